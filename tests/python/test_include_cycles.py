from pathlib import Path

import pytest
from include_cycles import find_cycle


def test_the_c_sources_have_no_include_cycle():
    assert find_cycle(Path(__file__).parents[2]) is None


@pytest.mark.parametrize(
    ("includes", "cycle"),
    [
        ({"a/one.h": "two.h", "a/two.h": "a/one.h"}, {"one.h", "two.h"}),
        (
            {"a/one.c": "b/two.h", "b/two.h": "", "b/deep/two.c": "a/one.h", "a/one.h": ""},
            {"a", "b"},
        ),
        ({"a/one.c": "b/two.h", "b/two.h": "", "a/one.h": "b/two.h"}, set()),
    ],
)
def test_a_cycle_is_found_between_files_and_between_folders(includes, cycle, tmp_path):
    for name, included in includes.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(f'#include "{included}"\n')
    assert {path.name for path in find_cycle(tmp_path) or ()} == cycle
