"""A tool for `--tool examples/calculator.py:calculator`. The model is shown its name, arguments and docstring."""

import ast
import operator

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node: ast.expr) -> float:
    """Not `eval`, since the model writes the text."""
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return OPERATIONS[type(operation)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")


def calculator(expression: str) -> str:
    """Calculates.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.12g}"
