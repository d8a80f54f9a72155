"""The options that are both command-line flags and Python keyword arguments, and where each lands in a recipe."""

from typing import NamedTuple


class Option(NamedTuple):
    name: str
    path: str
    kind: type
    metavar: str
    help: str
    aliases: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


DATA_OPTIONS = (
    Option("prompt", "data.prompt", str, "COL", "The prompt column, or several with commas between."),
    Option("answer", "data.answer", str, "COL", "The answer column, or several 0/1 columns of tags."),
    Option("system", "data.system", str, "TEXT", "Give every row this system prompt."),
    Option(
        "format", "data.format", str, "NAME", "chat, alpaca, prompt-answer, preference, text, pasted, pairs, tokens."
    ),
    Option("template", "data.template", str, "FILE", "A prompt template, or a chat template in Jinja."),
    Option("subset", "data.subset", str, "NAME", "The data set's subset, or the workbook's sheet."),
    Option("split", "data.split", str, "NAME", "The data set's split."),
    Option("train_on", "data.train_on", str, "PART", "answers (default), last or all."),
    Option("max_length", "data.max_length", int, "N", "Most tokens in an example."),
    Option("overlong", "data.overlong", str, "ACTION", "For longer examples: cut (default), drop or error."),
    Option("limit", "data.limit", int, "N", "Read only the first N rows."),
    Option("bad_rows", "data.bad_rows", str, "ACTION", "For rows that cannot be read: error (default) or skip."),
)
PRECISION = Option(
    "precision", "runtime.precision", str, "NAME", "auto (default), fp32, bf16, fp16, or int8 for training on a CPU."
)
TASK = Option("task", "data.task", str, "KIND", "labels, tags, regression, json, number, tool_calls or text.")
METRIC = Option("metric", "eval.metric", str, "NAME", "The task's score: a name, judge:MODEL or FILE.py:FUNCTION.")
REWARD = Option(
    "reward",
    "rewards.use",
    list[str],
    "NAME",
    "exact, number, json, regex:PATTERN, length, judge:MODEL or FILE.py:FUNCTION. Repeatable.",
)
TOOL = Option("tool", "episodes.tools", list[str], "FILE.py:FUNCTION", "A tool that the model may call. Repeatable.")
MAX_TURNS = Option("max_turns", "episodes.max_turns", int, "N", "The most replies in an episode. Default: 8.")
EPISODE_OPTIONS = (
    TOOL,
    Option("environment", "episodes.environment", str, "FILE.py:CLASS", "One instance for each episode, as in TRL."),
    MAX_TURNS,
)
TRAIN_OPTIONS = (
    Option("model", "model.name", str, "NAME_OR_DIR", "A language model or an encoder. Default: by the task."),
    Option("out", "out", str, "DIR", "The run directory. Default: a new one under runs/.", ("--output_dir",)),
    Option("start_from", "model.start_from", str, "RUN", "Begin a new run from a run, checkpoint or adapter."),
    *DATA_OPTIONS,
    TASK,
    Option("order", "data.order", str, "ORDER", "shuffle (default), file or by:FIELD."),
    Option("stream", "data.stream", bool, "", "Read the data while training, without storing it."),
    Option("eval_data", "eval.data", str, "FILE", "Held-out data."),
    Option("eval_rows", "eval.rows", int, "N", "Rows to hold out. 0: no evaluation."),
    METRIC,
    Option("replay", "training.replay", float, "X", "The share of examples spent on keeping general abilities."),
    Option("minutes", "minutes", float, "N", "Fit the steps so that the run ends within this time."),
    Option("epochs", "training.epochs", float, "X", "Passes over the data."),
    Option("steps", "training.steps", int, "N", "Optimizer steps, in place of --epochs."),
    Option("lr", "optimizer.lr", float, "X", "The peak learning rate."),
    Option("batch_size", "training.batch_size", int, "N", "Examples, pairs or prompts per step, over all devices."),
    Option("seed", "training.seed", int, "N", "The random seed."),
    Option("objective", "objective", str, "NAME", "sft (default); dpo, kto, orpo or simpo for preferences; grpo."),
    Option("beta", "loss.beta", float, "X", "The preference loss's beta, or for grpo the weight of the KL penalty."),
    REWARD,
    *EPISODE_OPTIONS,
    Option("samples", "sampling.samples", int, "N", "Answers sampled for each prompt. Default for grpo: 8."),
    Option("max_new_tokens", "sampling.max_new_tokens", int, "N", "Most tokens in a sampled answer. Default: 256."),
    Option("method", "method", str, "NAME", "lora (default), qlora or full."),
    Option("rank", "lora.rank", int, "N", "LoRA's rank. Default: 16."),
    PRECISION,
    Option("teacher", "teacher.name", str, "NAME_OR_DIR", "Distil from this model, run or MODEL@ADDRESS."),
    Option("unlabelled", "teacher.unlabelled", str, "FILE", "Prompts without answers, for the teacher to answer."),
    Option("on_policy", "teacher.on_policy", bool, "", "The student answers, and the teacher scores those answers."),
    Option("alpha", "teacher.alpha", float, "X", "The teacher's share of the loss. Default: 0.5."),
    Option(
        "temperature", "teacher.temperature", float, "X", "The distillation temperature, or for grpo that of sampling."
    ),
    Option("save_every", "checkpoints.every", float, "N", "Steps between checkpoints, or a fraction of the run."),
    Option("eval_every", "eval.every", float, "N", "Steps between evaluations, or a fraction of the run."),
    Option("devices", "runtime.devices", int, "N", "Data-parallel processes."),
    Option("shard", "runtime.shard", bool, "", "Shard the model over the processes (FSDP2)."),
)
FLAGS = {option.path: option.flag for option in TRAIN_OPTIONS}
"""By recipe key."""
