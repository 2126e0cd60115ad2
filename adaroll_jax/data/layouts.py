"""The names under which data sets keep each part of a row."""

import re

# The first group of which a row has a column is used. Two from one group are ambiguous.
CHAT_NAMES = ["messages", "conversations"]
QUESTION_NAMES = [
    ["prompt"],  # rows for TRL often keep the raw question beside the prompt that was made of it
    ["question"],
    ["problem"],
    [*CHAT_NAMES, "query", "instruction"],
    ["input"],
    ["conversation"],
]
FINAL_ANSWER_NAMES = [
    ["answer"],
    ["final_answer", "expected_answer", "ground_truth", "reward_model"],
    ["target", "gold"],
    ["answerkey", "answer_key"],
]
# These may hold working before the answer.
REPLY_NAMES = ["response", "output", "completion"]
SOLUTION_NAMES = [["solution"], [*REPLY_NAMES, "label"]]
ANSWER_NAMES = FINAL_ANSWER_NAMES + SOLUTION_NAMES
ANY_ANSWER_NAME = {name for group in ANSWER_NAMES for name in group}

# A demonstration is a whole chat if it has one, and its reply is the fullest that it has.
DEMONSTRATION_NAMES = [[*CHAT_NAMES, "conversation"], *QUESTION_NAMES]
COMPLETION_NAMES = [["completion"], ["response", "output"], ["solution"], ["answer"], ["target"]]

SYSTEM_NAMES = ["system", "system_prompt"]
CONTEXT_NAMES = ["context", "passage"]
CHOICE_NAMES = ["choices", "options"]
TOOL_NAMES = ["tools", "functions"]
# False or 0 under one of these says that a row or a message is not to be learnt.
VERDICT_NAMES = ["correct", "is_correct", "kto_tag"]
MARK_NAMES = ["label", "weight", "loss", "loss_mask", "train", "training", *VERDICT_NAMES]
# Names that say how good a reply is, in some other way.
SCORE = re.compile(
    r"(?:.*_)?(?:reward|score|rating|acc|accuracy|correctness|helpfulness|passed|verified|valid)"
    r"(?:_(?!model).*)?"
)

# Names that say something about a row or a message, and are no part of it.
ABOUT_THE_ROW = re.compile(
    r"(?:.*_)?(?:u?u?id|idx|index|number|key|hash|source|origin|dataset|file|filename|url|license"
    r"|type|level|difficulty|subject|topic|(?:sub)?category|categories|subfield|domain|tags?|name"
    r"|split|subset|ability|lang|language|year|date|time|timestamp|at|author|contest|model|version"
    r"|meta|metadata|info|notes?|comments?|remarks?|reasons?|answers?|markdown)(?:_?\d+)?"
    r"|(?:source|original|raw)_(?:prompt|question|problem)"
)
# How somebody reached the answer. RL has no use for it, but a demonstration might learn it.
WORKING = re.compile(
    r"(?:.*_)?(?:solutions?|rationale|explanation|reasoning|generations?|cot|equation)(?:_?\d+|_content)?"
)
