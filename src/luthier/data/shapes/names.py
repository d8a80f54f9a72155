"""What column names usually mean. A name only suggests: the values are checked as well."""

import re

from luthier.recipe.schema import Data

PROMPTS = (
    *("instruction", "prompt", "question", "query", "problem", "request", "user", "human", "q", "ques", "qn"),
    *("questions", "prompts", "instructions", "instruct", "inst", "instr", "usermessage", "userinput", "userprompt"),
    *("questiontext", "prompttext"),
)
INPUTS = ("input", "inputs", "inputtext", "textinput", "in", "inp")
HEADINGS = ("subject", "subjectline", "title", "headline", "heading")
CONTEXTS = ("context", "passage")
SOURCES = ("source", "src", "sourcetext")
ANSWERS = (
    *("output", "completion", "answer", "response", "reply", "solution", "target", "assistant", "bot", "gpt"),
    *("a", "ans", "resp", "out", "tgt", "outputs", "completions", "answers", "responses", "targets", "outputtext"),
    *("targettext", "answertext", "responsetext", "bestanswer", "correctanswer", "assistantresponse"),
)
TEXTS = ("text", "content", "document", "sentence", "article", "story", "body", "review", "utterance", "tweet")
LABELS = (
    *("label", "labeltext", "labelname", "labels", "category", "class", "intent", "sentiment", "emotion", "summary"),
    "classindex",
)
KEYS = ("answerkey", "correctoption", "correctchoice", "correct")
CHOICES = ("choices", "options", "optiona", "option1", "choice1", "answerchoices", "endings")
SYSTEMS = ("system", "systemprompt", "systemmessage", "systeminstruction")
ABOUT_THE_ROW = {
    *("id", "idx", "index", "uuid", "url", "source", "meta", "metadata", "title", "date", "timestamp", "language"),
    *("lang", "author", "license", "file", "filename", "path", "split", "subset", "dump", "filepath", "score"),
    *("promptturns", "promptnumber", "tokencount", "length", "languagescore", "intscore", "weight", "column1"),
}
CHATS = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue", "turns")
CHOSEN = ("chosen", "preferred", "chosenresponse", "responsechosen", "preferredoutput", "chosenanswer")
REJECTED = (
    *("rejected", "rejectedresponse", "responserejected", "rejectedanswer", "rejectedoutput", "dispreferred"),
    *("nonpreferredoutput", "nonpreferred", "rejectedmessages", "rejectedcompletion"),
)
REASONING = ("reasoning", "reasoningcontent", "thinking", "cot", "complexcot")
TOOLS = ("tools", "functions", "toolconfig")
KNOWN = {*PROMPTS, *INPUTS, *CONTEXTS, *SOURCES, *ANSWERS, *TEXTS, *LABELS, *CHATS, *CHOSEN, *SYSTEMS, "id"}

# These are looked for at the start of any word of a name.
WORKING_WORDS = ("expla", "rationale", "reason", "justif", "thought", "think", "analys", "steps", "critique", "evaluat")
ANSWER_WORDS = (
    *("answer", "response", "output", "completion", "solution", "reply", "target", "label", "generat", "predict"),
    *("chosen", "reject", "correct", "incorrect", "wrong", "distractor", "truth", "summar", "attempt"),
    *("feedback", "judg", "preference", *WORKING_WORDS),
)
"""Another answer, or the way to one. In the prompt it would give the answer away."""
CONTEXT_WORDS = ("context", "passage", "document", "background", "paragraph", "article", "story", "body")
REMARK_WORDS = ("note", "comment", "remark", "meta", "citation", "seed")
TIDIED_WORDS = ("clean", "process", "preprocess", "norm", "token", "lemma", "stem", "orig", "raw")
"""Of the same text in another form."""
MEASURE_WORDS = ("count", "length", "len", "size", "token", "word", "char", "page", "line", "year", "time", "perplex")
"""Of what a corpus of plain text notes about each text."""
OPTION_WORDS = ("option", "choice")
STRUCTURE_WORDS = ("schema", "table")
ID_WORDS = {"id", "ids", "idx", "index", "uuid", "guid", "uid", "hash", "unnamed"}


def plain_name(column: str) -> str:
    """A name without its spelling, so that `Best Answer`, `best_answer` and `bestAnswer` are one."""
    return re.sub(r"[\W_]", "", column.lower())


def name_words(column: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())


def has_word(column: str, beginnings: tuple[str, ...]) -> bool:
    return any(word.startswith(beginnings) for word in name_words(column))


def is_known_name(column: str) -> bool:
    return plain_name(column) in KNOWN


def names_a_class(column: str) -> bool:
    return plain_name(column) in set(LABELS) - {"summary"}


def describes_the_row(column: str) -> bool:
    name = plain_name(column)
    return name in ABOUT_THE_ROW or (name not in LABELS and not ID_WORDS.isdisjoint(name_words(column)))


def named_columns(settings: Data) -> list[str]:
    """The columns that the user asked for, as they were typed."""
    return [name.strip() for names in (settings.prompt, settings.answer) if names for name in names.split(",")]
