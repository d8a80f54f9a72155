"""The example notebook, and an interrupt, in a real kernel."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
from helpers import ROOT
from nbclient import NotebookClient

import luthier

HTML = "<img src=x onerror=alert(1)>"
INTERRUPTED = """
import os, signal
def interrupt(event):
    if event["event"] == "step" and event["step"] == 2:
        os.kill(os.getpid(), signal.SIGINT)
luthier.train(tickets, model=MODEL, steps=5, eval_rows=0, out="interrupted", on_event=interrupt)
"""


def shown_by(cell):
    return " ".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)


def test_the_example_runs_and_an_interrupt_saves(tiny):
    shutil.copy(ROOT / "examples/tickets.csv", ".")
    notebook = nbformat.read(ROOT / "examples/tickets.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code[0].source += f"\nMODEL, EPOCHS = {tiny(max_position_embeddings=1024)!r}, 1"
    interrupted = nbformat.v4.new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]})
    notebook.cells += [interrupted, resumed := nbformat.v4.new_code_cell("luthier.resume('interrupted')")]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(Path.cwd())}}).execute()
    preview, training, verdict, predictions = (shown_by(cell) for cell in code[1:5])
    assert "<mark>" in preview
    assert "<progress" in training
    assert luthier.Run(next(Path("runs").iterdir())).result["verdict"]["reasons"][0][:30] in verdict
    assert "<svg" in verdict
    assert "confidence" in predictions
    (error,) = (output for output in interrupted.outputs if output.output_type == "error")
    assert error.traceback == [
        f"Stopped and saved. Go on with: luthier.resume({str(Path('interrupted').absolute())!r})"
    ]
    assert luthier.Run("interrupted").events("resume")[0]["step"] == 3
    assert ": done" in shown_by(resumed)


def test_a_frame_comes_back_with_its_index_and_types(train):
    run, frame = train(), pd.DataFrame({"prompt": ["what is 1", ""], "confidence": [7, 8]}, index=["a", "b"])
    answered = luthier.predict(run, frame, max_new_tokens=4)
    pd.testing.assert_frame_equal(answered.iloc[:, :2], frame.rename(columns={"confidence": "input_confidence"}))
    assert answered["prediction"]["a"] == luthier.load(run).predict(["what is 1"], max_new_tokens=4)[0]["prediction"]
    assert answered["problem"]["b"] == "the prompt is empty"


def test_rows_are_shown_as_text(train, inspect):
    rows = [{"prompt": f"{HTML} {n}", "answer": HTML * (1 + n % 2)} for n in range(12)]
    run = train(rows, eval_rows=4)
    for shown in (inspect(rows), run, luthier.evaluate(run)):
        assert ("&lt;img" in shown._repr_html_(), "<img" in shown._repr_html_()) == (True, False)
    assert "No settings differ" in luthier.compare(run, run)._repr_html_()
