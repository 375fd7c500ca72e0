import pytest

import dlprof_jupyter as dl

LINE = "{}onednn_verbose,v1,{:f},ukernel,exec,cpu,brgemm,,undef,src:bf16::blocked:ab::f0,,,{},{}\n"
EPOCH = 1.7e12


def log_of(tmp_path, calls):
    path = tmp_path / "run.log"
    path.write_text("".join(LINE.format(rank, EPOCH + at, *rest) for rank, at, *rest in calls))
    return dl.load(path)


@pytest.mark.parametrize("rounds", [1, 3000])
def test_eight_calls_side_by_side_take_the_time_of_one(tmp_path, rounds):
    calls = []
    for start in range(0, 20 * rounds, 20):
        calls += [("", start, f"{size}x8:8x8", 10) for size in (8, 16) * 4]
        calls.append(("", start + 10, "4x8:8x8", 3))
    profile = log_of(tmp_path, calls)
    assert profile.stats.onednn_ms == pytest.approx(13 * rounds)
    rows = profile.primitives.set_index("problem")
    assert rows["total_ms"].to_dict() == pytest.approx(
        {"8x8:8x8": 5 * rounds, "16x8:8x8": 5 * rounds, "4x8:8x8": 3 * rounds}
    )
    assert rows["calls"].sum() == 9 * rounds


def test_ranks_do_not_share_their_time(tmp_path):
    profile = log_of(tmp_path, [(f"[rank{rank}]:", 0, "8x8:8x8", 10) for rank in range(2)])
    assert profile.primitives["total_ms"].tolist() == [10, 10]
