import json
import math
import shutil

import pytest

from trainer_agent.rl.data import Data, read_problems
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.loop import prepare
from trainer_agent.rl.rewards import exact_match, load_reward, score

ROWS = [{"prompt": f"{100 + index}+10=", "answer": "x"} for index in range(40)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompts(problems):
    return [problem["prompt"] for problem in problems]


def test_jsonl_as_saved_on_windows_and_parquet_agree(tmp_path):
    import pyarrow.parquet

    rows = [{"prompt": [{"role": "user", "content": "é\u2028?"}], "answer": 1}] * 2
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "a.jsonl").write_bytes(text.encode("utf-8-sig"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_problems(tmp_path / "a.jsonl", "prompt") == read_problems(tmp_path / "a.parquet", "prompt") == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "No such file"),
        ("a.parquet", None, "No such file"),
        ("a.jsonl", b"\n", "no prompts"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("a.jsonl", b'[{"prompt": "a"}]', "one JSON object on each line"),
        ("a.jsonl", b'{"question": "a"}', "no 'prompt' among question"),
        ("a.jsonl", b'{"prompt": null}', "must be text"),
        ("a.jsonl", b'{"prompt": [{"text": "a"}]}', "role and content"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.parquet", b'{"prompt": "a"}', "not a Parquet file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_problems(tmp_path / name, "prompt")


def test_the_built_in_sums_keep_evaluation_unseen(make_config):
    data = Data(make_config({"evaluation.problems": 1000}))
    assert len(data.eval) == 1000
    assert not set(prompts(data.eval)) & set(prompts(data.train))


def test_held_out_prompts_are_never_trained_on_even_if_repeated(make_config, tmp_path):
    data = Data(make_config({"data.train": write(tmp_path / "a.jsonl", ROWS * 2)}))
    assert data.eval
    assert not set(prompts(data.eval)) & set(prompts(data.train))


def test_overlap_with_the_evaluation_file_and_long_prompts_are_left_out(make_config, tmp_path, caplog):
    train = write(tmp_path / "a.jsonl", [*ROWS, {"prompt": "1" * 17}])
    data = Data(make_config({"data.train": train, "data.eval": write(tmp_path / "b.jsonl", ROWS[:5])}))
    assert (data.train, data.eval) == (ROWS[5:], ROWS[:5])
    assert "left out 1 prompts" in caplog.text
    assert "left out 5 training prompts" in caplog.text


def test_each_pass_has_every_problem_in_a_new_order(make_config, tmp_path):
    data = Data(make_config({"data.train": write(tmp_path / "a.jsonl", ROWS)}))
    size = len(data.train)
    first, second = prompts(data.take(0, size)), prompts(data.take(size, size))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(prompts(data.train))
    assert prompts(data.take(size - 1, 2)) == [first[-1], second[0]]


def test_chat_template_and_system_prompt(make_config, tiny_model, tmp_path):
    messages = [{"prompt": [{"role": "user", "content": "12"}]}]
    with pytest.raises(InputError, match="no chat template"):
        Data(make_config()).encode(messages)
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    template = "{% for m in messages %}{{ m.content }}+{% endfor %}{% if add_generation_prompt %}={% endif %}"
    (model / "chat_template.jinja").write_text(template)
    data = Data(make_config({"model.path": str(model), "data.system_prompt": "9"}))
    assert data.decode(data.encode([*messages, {"prompt": "12"}])) == ["9+12+="] * 2


def test_a_response_that_cannot_fit_the_model_is_refused(make_config):
    with pytest.raises(InputError, match="the model allows 128"):
        Data(make_config({"rollout.max_new_tokens": 200}))


def test_a_reward_function_cannot_change_the_prompts():
    problem = {"prompt": [{"role": "user", "content": "1+1"}]}
    score(lambda response, row: row["prompt"].append({"role": "assistant", "content": response}), "2", problem)
    assert len(problem["prompt"]) == 1


def test_a_users_reward_function(tmp_path):
    (tmp_path / "mine.py").write_text("def length(r, p): return len(r) * p['w']\ndef wrong(r): return 0\n")
    assert score(load_reward(f"{tmp_path}/mine.py:length"), "abc", {"w": 2}) == 6
    for name, message in [("mine.py:wrong", "must take"), ("mine.py:gone", "no function"), ("no.py:f", "cannot load")]:
        with pytest.raises(InputError, match=message):
            load_reward(f"{tmp_path}/{name}")


def test_scores_that_are_not_numbers():
    assert all(math.isnan(score(lambda *_, value=value: value, "", {})) for value in (None, math.inf))
    with pytest.raises(InputError, match="must return a number"):
        score(lambda *_: {"score": 1}, "", {})


def test_the_default_reward_needs_answers_and_takes_a_float_columns(make_config, tmp_path):
    with pytest.raises(InputError, match="no 'answer'"):
        prepare(make_config({"data.train": write(tmp_path / "a.jsonl", [*ROWS, {"prompt": "1+1="}])}))
    assert [exact_match(" 42\n", {"answer": answer}) for answer in (42, 42.0, "42", 42.5)] == [1, 1, 1, 0]
