"""Rows that today's rules read differently from earlier releases, or refuse."""


def said(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": r, "content": x, **fields} for r, x in zip(roles, texts, strict=False)]


def called(n, results=1):
    function = {"name": "play", "arguments": f'{{"song": {n}}}'}
    calls = [{"id": "c", "type": "function", "function": function}]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}
    return [*said(f" Play {n}"), reply, *[{"role": "tool", "content": "ok"}] * results]


TOOLS = [{"type": "function", "function": {"name": "play", "parameters": {}}}]
QUESTIONS = {
    "context": lambda n: {"question": f"Q{n}", "context": "C", "system": "S", "answer": n},
    "unread": lambda n: {"question": f"Q{n}", "prompt": f"P{n} ", "about": "a b c", "answer": n},
    "letters": lambda n: {"question": f"Q{n}", "A": "x", "B": "y", "answer": "B"},
    "choices": lambda n: {"question": f"Q{n}", "choices": ["x", "y"], "answer": "AxB"[n % 3]},
    "key": lambda n: {"question": f"Q{n}", "answerKey": "A", "label": n, "tools": TOOLS},
    "alpaca": lambda n: {
        "instruction": f"I{n}",
        "input": "x",
        "output": n,
        "history": [["a", "b"]],
    },
    "calls": lambda n: {"messages": called(n, results=2), "answer": n},
    "fields": lambda n: {"messages": said(f"Q{n} ", "It is so", name="Al", odd=1), "answer": n},
    "repeats": lambda n: {"question": f"Q{n % 6 and n}" if n < 20 else "Q0", "answer": n},
    "damaged": lambda n: {"question": f"\frac{n}", "answer": ["#N/A", "2-Jan", n][n % 3]},
}
DEMONSTRATIONS = {
    "calls": lambda n: {"messages": [*called(n), *said("", "Done")[1:]], "tools": TOOLS * (n % 2)},
    "marked": lambda n: {"messages": said(f"Q{n}", "A", loss=False), "label": False, "system": "S"},
    "thinking": lambda n: {"messages": said(f"Q{n % 4}", "A", "R", "B", reasoning_content="T")},
    "pairs": lambda n: {"prompt": said("a", "b", f"Q{n}"), "completion": "#N/A", "why": "a b c"},
}
