import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from tidewise.controller.policies.text import comments, extract, nested, rewritten

FILES = [
    "# 1\n[modules.a] # 2\nx = 1 # 3\n# 4\n\n# 5\n[modules.a.knobs.k] # 6\nmax = 2\n# 7",
    "# 1\nversion = 1 # 2\n\n# 3\n[[ modules . 'a' . schedules ]] # 4\nx = 1\n[[modules.a.schedules]]\nx = 2 # 5\n",
    "modules.a.x = 1 # 1\n# 2\nmodules.a.knobs.k = { max = 2 } # 3\n",
    "[modules] # 1\na = { x = 1 } # 2\n",
    "[modules.a.knobs.k] # 1\nmax = 2\n[modules.a] # 2\nx = 1 # 3\n",
    '[modules.a]\r\nx = [ # 1\r\n  [\'#\', "]"], # 2\r\n]\r\n"=#" = """\r\n[no] # """" # 3\r\n',
]


@pytest.mark.parametrize("file", FILES)
def test_a_policy_keeps_its_settings_and_comments_out_of_a_file_and_back_in(file):
    expected = [f"# {number}" for number in range(1, file.count("# ") + 1 - ("[no]" in file))]
    (text,) = extract(file, [("modules", "a")]).values()
    assert tomllib.loads(text) == tomllib.loads(file)["modules"]["a"] and sorted(comments(text)) == expected
    again = extract(nested(text, "modules", "a"), [("modules", "a")])["modules", "a"]
    assert again == text


def test_each_comment_goes_with_its_own_policy():
    file = "[based_on] # ours\n\n[units.a]\nx = 1\n# x = 2\n\n# about b\n[units.b]\ny = 1\n"
    assert extract(file, [("units", "a"), ("units", "b")]) == {
        ("units", "a"): "x = 1\n# x = 2\n",
        ("units", "b"): "# about b\ny = 1\n",
    }


keys = st.text("a.#'\"[]= \\é", min_size=1, max_size=3)
values = st.recursive(
    st.integers(0, 9) | st.text("#'\"[]\n\\", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=6,
)
policies = st.dictionaries(keys, values, max_size=3)


@given(policies, policies, keys)
def test_no_name_or_value_confuses_it(before, after, name):
    text = "".join(f"{line} # {place}\n" for place, line in enumerate(tomli_w.dumps(before).splitlines()))
    changed = rewritten(after, text)
    assert tomllib.loads(changed) == after and sorted(comments(changed)) == sorted(comments(text))
    back = extract(nested(text, "units", name), [("units", name)])["units", name]
    assert tomllib.loads(back) == before and comments(back) == comments(text)
