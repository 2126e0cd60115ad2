"""What fine-tuning learns from a row, against what transformers renders."""

import csv
import json

import datasets
import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.data.demonstrations import read_demonstrations
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.tasks.reading import read_source
from adaroll_jax.tasks.task import Task
from tests.data.templates import end_of, tokenizers_for

WRITE_CALLS = ["qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_5_think", "llama3_2"]
FAMILIES = [*WRITE_CALLS, "gemma3", "smollm2", "smollm3"]


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def schema(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, arguments, result='{"ok": true}'):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "user", "content": f"Please {name}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": "Done"},
    ]


SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = [
    {"messages": turns("1+1?", "Two.")},
    {"messages": [SYSTEM, *turns("Hi ", "Hello", "Why é?\n", "\nSo.", "And?", '{"a": 1}')]},
]
WITH_TOOLS = [
    {"messages": calling("forecast", {"town": "Oslo"}), "tools": [schema("forecast", "town")]},
    {"messages": calling("play", {"song": "Help"}), "tools": [schema("play", "song")]},
]


def read(rows, tokenizer=None, reserved=(), **settings):
    renderer = Renderer(tokenizer or Tokenizer.of_bytes(), Data(**settings))
    return read_demonstrations(rows, renderer, positions=9000, reserved=reserved)


def replies_of(shown):
    """For each stretch that is learnt: all the tokens up to its end, and its own."""
    found = []
    for sequence in shown.training:
        prompt, tokens = sequence.prompt, sequence.tokens.tolist()
        marks = [False, *sequence.mask, False]
        edges = [at for at in range(len(tokens) + 1) if marks[at] != marks[at + 1]]
        spans = zip(edges[::2], edges[1::2], strict=True)
        found += [(prompt + tokens[:end], tokens[start:end]) for start, end in spans]
    return found


def learnt(rows, family="qwen3_5_nothink", **settings):
    ours = tokenizers_for(family)[0]
    return [ours.decode_reply(own) for _, own in replies_of(read(rows, ours, **settings))]


def rendered(rows, theirs, family, **variables):
    """The same from transformers: what follows the prompt for each reply, up to its stop token."""
    found, stop = [], theirs.convert_tokens_to_ids(end_of(family))
    for row in rows:
        chat, options = row["messages"], {"tools": row.get("tools"), **variables}
        for at in (at for at, x in enumerate(chat) if x["role"] == "assistant"):
            prompt = theirs.apply_chat_template(chat[:at], add_generation_prompt=True, **options)
            prompt, whole = prompt.input_ids, theirs.apply_chat_template(chat[: at + 1], **options)
            end = whole.input_ids.index(stop, len(prompt)) + 1
            assert whole.input_ids[: len(prompt)] == prompt
            found.append((whole.input_ids[:end], whole.input_ids[len(prompt) : end]))
    return found


@pytest.mark.parametrize("thinks", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_transformers_and_the_loss_covers_what_was_generated(family, thinks):
    (ours, theirs), rows = tokenizers_for(family), PLAIN + WITH_TOOLS * (family in WRITE_CALLS)
    expected = rendered(rows, theirs, family, **thinks)
    assert replies_of(read(rows, ours, chat_template_kwargs=thinks)) == expected
    own = [row | {"chat_template_kwargs": thinks} for row in rows]
    opposite = {name: not x for name, x in thinks.items()}
    assert replies_of(read(own, ours, chat_template_kwargs=opposite)) == expected


@pytest.mark.parametrize("family", ["qwen3_5_think", "smollm2"])
def test_the_tokens_are_transformers_where_a_prompts_end_merges_with_the_reply(family):
    (ours, theirs), chat = tokenizers_for(family, merged=["\n\n"]), turns("1+1?", "\nTwo.")
    ((whole, own),) = replies_of(read([{"messages": chat}], ours))
    assert whole == theirs.apply_chat_template(chat).input_ids[:-1]
    assert ours.decode_reply(own).replace("</think>\n\n", "") == "\n\nTwo."


def test_smollm3_gets_its_own_offer_of_tools_and_the_calls_that_it_asks_for():
    ours, theirs = tokenizers_for("smollm3")
    chat = calling("play", {"song": "Help"})
    text = '<tool_call>\n{"name": "play", "arguments": {"song": "Help"}}\n</tool_call>'
    chat[1] = {"role": "assistant", "content": text}
    expected = rendered([WITH_TOOLS[1] | {"messages": chat}], theirs, "smollm3")
    assert replies_of(read(WITH_TOOLS[1:], ours)) == expected


@pytest.mark.parametrize("family", ["gemma3", "smollm2"])
def test_a_template_without_tools_learns_calls_as_an_episode_reads_them(family):
    chat = calling("play", {"song": "Help"})
    chat[1]["tool_calls"] *= 2
    chat.insert(2, chat[2])
    call = '<tool_call>{"name": "play", "arguments": {"song": "Help"}}</tool_call>'
    assert learnt([WITH_TOOLS[1] | {"messages": chat}], family) == [call * 2, "Done"]


def as_openai(row, *, legacy=False):
    messages = []
    for message in row["messages"]:
        message = dict(message, role=message["role"].replace("system", "developer"))
        if calls := message.pop("tool_calls", None):
            function = calls[0]["function"]
            function = function | {"arguments": json.dumps(function["arguments"])}
            modern = {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}
            message |= {"content": None} | ({"function_call": function} if legacy else modern)
        elif message["role"] == "tool":
            message |= {"role": "function", "name": "f"} if legacy else {"tool_call_id": "c1"}
        else:
            key = "value" if legacy else "text"
            message["content"] = [{"type": "text", key: message["content"]}]
        messages.append(message)
    tools = row.get("tools", [])
    offered = {"functions": [x["function"] for x in tools]} if legacy else {"tools": tools}
    return {"messages": messages, **offered}


def as_sharegpt(row):
    names = {"user": "human", "assistant": "gpt", "tool": "observation"}
    conversation = [
        {"from": "function_call", "value": json.dumps(x["tool_calls"][0]["function"])}
        if "tool_calls" in x
        else {"from": names[x["role"]], "value": x["content"]}
        for x in row["messages"]
        if x != SYSTEM
    ]
    tools = json.dumps([x["function"] for x in row.get("tools", [])])
    system = SYSTEM["content"] * (SYSTEM in row["messages"])
    return {"conversations": conversation, "system": system, "tools": tools}


def stored_as(kind, rows, folder):
    if kind == "list":
        return rows
    if kind == "jsonl":
        (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return folder / "a.jsonl"
    columns = dict.fromkeys(name for row in rows for name in row)
    dataset = datasets.Dataset.from_list([columns | row for row in rows])
    if kind == "dataset":
        return dataset
    getattr(dataset, "to_parquet" if kind == "parquet" else "to_json")(folder / f"a.{kind}")
    return folder / f"a.{kind}"


@pytest.mark.parametrize("kind", ["list", "jsonl", "dataset", "parquet", "json"])
@pytest.mark.parametrize(
    "layout",
    [dict, as_sharegpt, as_openai, lambda row: as_openai(row, legacy=True)],
    ids=["transformers", "sharegpt", "openai", "openai-functions"],
)
def test_the_same_chats_give_the_same_tokens_however_they_are_stored(layout, kind, tmp_path):
    rows = list(map(layout, PLAIN + WITH_TOOLS))
    for message in (x for row in rows for x in row.get("messages", [])):
        if kind not in ("list", "jsonl") and isinstance(message["content"], list):
            message["content"] = list(message["content"][0].values())[1]  # a column has one type
    source = stored_as(kind, rows, tmp_path)
    for family in ("qwen2_5", "qwen3_5_nothink", "llama3_2"):
        ours, theirs = tokenizers_for(family)
        assert replies_of(read(source, ours)) == rendered(PLAIN + WITH_TOOLS, theirs, family)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]},
        {"instruction": "Add.\n\n1 2", "input": "", "output": "3", "history": '[["Hi", "Hello"]]'},
        {"messages": json.dumps(turns("Hi", "Hello", "Add.\n\n1 2", "3"))},
        {"messages": turns("Hi", "Hello", "Add.\n\n1 2", "3"), "prompt": "Hi", "completion": "3"},
    ],
)
def test_alpacas_columns_and_other_layouts_give_the_same_chat(row):
    (ours, theirs), chat = tokenizers_for("qwen3"), turns("Hi", "Hello", "Add.\n\n1 2", "3")
    expected = rendered([{"messages": [SYSTEM, *chat]}], theirs, "qwen3")
    assert replies_of(read([row | {"system": SYSTEM["content"]}], ours)) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("Hi", "Hello", "Add"), "completion": "3"},
        {"messages": turns("Hi", "Hello", "Add"), "completion": turns("", "3")[1:]},
        {"prompt": turns("Hi", "Hello", "Add"), "completion": "3", "messages": None},
        {"question": "Add", "answer": "3"},
        {"problem": "Add", "solution": "3", "answer": "three", "level": "Level 1"},
        {"input": "Add", "output": "3"},
        {"instruction": "Add", "output": "3", "text": "Below is a task. Add. Response: 3"},
        {"messages": [*turns("", "How can I help?")[1:], *turns("Add", "3")]},
    ],
)
def test_a_completion_alone_is_learnt(row):
    assert learnt([row]) == ["3"]


def test_a_null_that_a_call_really_has_is_kept():
    rows = [{"messages": calling("note", {"by": None})}]
    assert '{"by": null}' in learnt(rows, "qwen2_5")[0]


@pytest.mark.parametrize("kind", ["list", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("label", True, False), ("loss", True, False), ("weight", 1.0, 0.0), ("kto_tag", "1", "0")],
)
def test_what_is_marked_as_rejected_is_context_and_is_not_learnt(name, good, bad, kind, tmp_path):
    chat = turns("Q", "WRONG", "Again", "right")
    chat[1][name], chat[3][name] = bad, good
    rows = [{"messages": chat, name: good}, {"messages": turns("R", "REJECTED"), name: bad}]
    ours = tokenizers_for("qwen2_5")[0]
    ((whole, own),) = replies_of(read(stored_as(kind, rows, tmp_path), ours))
    assert (ours.decode_reply(own), "WRONG" in ours.decode_reply(whole)) == ("right", True)


def thinking(name="reasoning_content"):
    chat = turns("2+3", "five")
    chat[1][name] = "add them"
    return [{"messages": chat}]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])
def test_reasoning_is_learnt_as_the_template_renders_it(family, name):
    ours, theirs = tokenizers_for(family)
    assert replies_of(read(thinking(name), ours)) == rendered(thinking(), theirs, family)


@pytest.mark.parametrize(
    "rows", [thinking(), [{"messages": turns("2+3", "<think>\nadd them\n</think>\n\nfive")}]]
)
def test_thinking_that_a_prompt_opens_is_learnt_even_if_the_template_strips_it(rows):
    assert learnt(rows, "deepseek_r1_distill") == ["add them\n</think>\n\nfive"]


@pytest.mark.parametrize(
    ("family", "variables", "cause"),
    [
        ("qwen3_5_nothink", {}, "closes the thinking"),
        ("qwen3", {"enable_thinking": False}, "closes the thinking"),
        *((x, {}, "leaves out") for x in ("qwen2_5", "llama3_2", "gemma3", "smollm2", "smollm3")),
    ],
)
def test_reasoning_that_the_model_would_not_generate_is_refused(family, variables, cause):
    with pytest.raises(InputError, match=f"row 1 .*{cause}"):
        learnt(thinking(), family, chat_template_kwargs=variables)
    ignoring = {"chat_template_kwargs": variables, "ignore_columns": ["reasoning_content"]}
    assert learnt(thinking(), family, **ignoring) == ["five"]


@pytest.mark.parametrize(
    ("prompt", "row", "shown"),
    [
        ("{context} Q: {question}", {"context": "C", "question": "Why?"}, None),
        ("{context} Q: {question}", {"context": "C", "question": "Why?"}, {"prompt": "C Q: Why?"}),
        ("Make {target} of {nums}", {"target": 7, "nums": [3, 4]}, None),
        ("Make {target} of {nums}", {"target": 7, "nums": [3, 4]}, {"prompt": "Make 7 of 3, 4"}),
        ("Q: {question} A:", {"question": "Why?"}, {"prompt": "Q: Why? A:"}),
        ("{word}=", {"word": "cat"}, {"prompt": "cat"}),
        ("{question} {x}", {"question": " Why? ", "system": "S", "passage": "P"}, None),
        ("{question}", {"question": "Which?", "A": "x", "B": "y", "C": "z"}, None),
        ("{question}", {"messages": turns("Q "), "tools": [schema("play", "song")]}, None),
    ],
)
def test_a_demonstration_has_the_prompt_of_rl(prompt, row, shown):
    ours, data = tokenizers_for("qwen2_5")[0], Data(prompt=prompt, system_prompt="Hi")
    questions = read_source([row | {"answer": "7"}], data)["train"]
    rows, settings = (
        [(shown or row) | {"completion": "7"}],
        {"prompt": prompt, "system_prompt": "Hi"},
    )
    (demonstration,) = read(rows, ours, **settings).training
    assert [demonstration.prompt] == Task.of_all(questions, ours, data).prompts
    with pytest.raises(InputError, match="no demonstration"):
        read(rows, ours, reserved=questions, **settings)


@pytest.mark.parametrize("more", [{}, {"context": "C", "choices": ["x", "y"]}])
def test_a_held_out_question_is_not_demonstrated_with_or_without_its_context(more):
    row = {"question": "Which?", "context": "C", "choices": ["x", "y"], "answer": "B"}
    shown = {"prompt": "Which?", "completion": "The answer is B."} | more
    with pytest.raises(InputError, match="no demonstration"):
        read([shown], reserved=read_source([row])["train"])


def test_a_chat_with_no_reply_is_left_out_and_named(caplog):
    assert learnt([PAIR, {"messages": turns("Q")}]) == ["A"]
    assert "1 demonstrations with an empty question or reply: demonstrations row 2" in caplog.text


def test_calls_in_completions_lose_the_nulls_that_a_data_set_gave_them():
    rows = [{"prompt": x["messages"][:1], "completion": x["messages"][1:2]} for x in WITH_TOOLS]
    assert learnt(datasets.Dataset.from_list(rows).to_list()) == learnt(rows)


def test_a_held_out_question_is_not_demonstrated_in_a_later_turn_either():
    reserved = read_source([{"question": "2+3", "answer": "5"}])["train"]
    rows = [{"messages": turns("Hi", "Hello", text, "5")} for text in ("2+3", "1+4")]
    ((whole, _), _) = replies_of(read(rows, tokenizers_for("qwen2_5")[0], reserved))[::-1]
    assert "1+4" in Tokenizer.of_bytes().decode_reply([x for x in whole if x < 256])


@pytest.mark.parametrize("later", [lambda n: [f"Q{n}", "A"], lambda n: []])
@pytest.mark.parametrize("greeting", ["Hi", "Hello", "Hey", "Good day"])
def test_at_most_a_tenth_are_held_out_and_no_prompt_is_on_both_sides(greeting, later):
    rows = [{"messages": turns(greeting, f"Yes {n}", *later(n))} for n in range(91)]
    rows += [{"messages": turns(f"Other {n}", "A")} for n in range(9)]
    training, held_out, _ = read(rows, tokenizers_for("smollm2")[0])
    assert (1 <= len(held_out) <= 10, len(training) + len(held_out)) == (True, 100)
    if not later(0):
        assert not {tuple(x.prompt) for x in training} & {tuple(x.prompt) for x in held_out}


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"lineterminator": "\r\n\r\n"}, {"quoting": 1}],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_gives_the_same_demonstrations_without_its_gaps(options, encoding, tmp_path):
    rows = [('Say "é";\nthen, stop', " So,\nit is"), ("B", "007")]
    table = [("Prompt", "Completion", "label"), *((*x, "TRUE") for x in rows), ("", "", "")]
    table += [("C", "#N/A", "TRUE"), ("D", "", "TRUE"), ("E", "wrong", "FALSE")]
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(table)
    expected = read([{"prompt": prompt, "completion": reply} for prompt, reply in rows])
    assert read(tmp_path / "a.csv").fingerprint() == expected.fingerprint()


def marked(**fields):
    return {"messages": [*turns("Q"), {"role": "assistant", "content": "A", **fields}]}


PAIR = {"prompt": "Q", "completion": "A"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Once upon a time"}, "must have one 'question' field"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "must have a reply"),
        ({"messages": turns("Q" * 9000, "A")}, "passes the model's 9000 positions"),
        ({"messages": turns("Q", "A", "R", None)}, "has an empty reply"),
        ({"messages": turns("Q", "A"), "completion": "B"}, "'completion' holds another"),
        ({"messages": turns("Q", "A"), "response": "Another whole reply"}, "column 'response'"),
        ({"prompt": "Q", "completion": "[{'role': 'assistant'}]"}, "written out as text"),
        ({"prompt": "Q", "response": "A", "output": "B"}, "'response' or in 'output'"),
        ({"prompt": "Q", "completion": "A<end_of_turn>"}, "ends with the model's stop token"),
        ({"prompt": "Q", "completion": "\frac{1}{2}"}, r"\\frac with a single backslash"),
        (PAIR | {"rationale": "First add them up."}, "column 'rationale'"),
        (PAIR | {"images": ["a.png"]}, "column 'images'"),
        (PAIR | {"verified": False}, "column 'verified'"),
        (PAIR | {"labels": [True, False]}, "column 'labels'"),
        (PAIR | {"choices": ["x", "y"], "completion": 1}, "looks like an index"),
        (marked(content=[{"type": "text", "text": "A", "loss": False}]), "'loss' on a part"),
        (PAIR | {"reward": 0}, "column 'reward'"),
        (PAIR | {"label": "spam"}, "'label' says whether to learn"),
        (PAIR | {"tools": ["hammer"]}, "'tools' must be"),
        (PAIR | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        (marked(weight=0.5), "'weight' says whether to learn"),
        (marked(masked=True), "field 'masked'"),
        (marked(refusal="No"), "field 'refusal'"),
        (marked(reasoning="a", thinking="b"), "differ"),
        (marked(content=[{"type": "image_url", "image_url": "a.png"}]), "not text"),
        (marked(function_call={"name": "f", "arguments": "{'a': 1}"}), "must be valid JSON"),
        (marked(function_call={"name": "f", "input": {"a": 1}}), "has 'input'"),
        (marked() | {"system": "One", "system_prompt": "Two"}, "another in 'system_prompt'"),
        ({"messages": turns("Q") + turns("R", "A")}, "template failed: Conversation roles must"),
    ],
)
def test_a_row_that_could_teach_the_wrong_thing_is_refused_by_name(row, cause):
    with pytest.raises(InputError, match=f"row 2.*{cause}") as refusal:
        learnt([PAIR, row], "gemma3")
    assert "Data.chat" not in str(refusal.value)


def test_a_system_message_that_the_template_drops_is_refused():
    with pytest.raises(InputError, match=r"row 1 has a system message .* leaves out"):
        learnt([{"messages": [*turns("Q", "A"), SYSTEM, *turns("R", "B")]}], "smollm3")


def test_a_prompt_that_the_demonstrations_cannot_fill_is_refused():
    with pytest.raises(InputError, match=r"names \{context\}.* row 1"):
        read([PAIR], prompt="{context} Q: {question}")


def test_a_stop_token_that_a_row_may_hold_ends_its_reply_once():
    ours, row = tokenizers_for("gemma3")[0], {"prompt": "Q", "completion": "A<end_of_turn>"}
    expected = read([PAIR], ours).fingerprint()
    assert read([row], ours, control_tokens=True).fingerprint() == expected


def test_gsm8ks_solutions_are_demonstrations_as_they_stand(gsm8k):
    rows = list(map(json.loads, (gsm8k / "test.jsonl").read_text().splitlines()))
    training, held_out, _ = read(gsm8k / "test.jsonl")
    texts = [Tokenizer.of_bytes().decode_reply(x.tokens) for x in training + held_out]
    assert (sorted(texts), len(held_out)) == (sorted(row["answer"] for row in rows), 64)
