from oarlock.data.references import doubtful_references
from oarlock_common.config.reward_settings import RewardSettings


def test_each_answer_in_doubt_is_named_by_its_row(read, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt;answer\na;17\nb;\nc;2,5\nd;1.234\ne;NaN\nf;2 or 3\n")

    def lines_in_doubt(use):
        lines = doubtful_references(read(tmp_path / "rows.csv").reader, RewardSettings(use=use))
        return [int(line.partition("line ")[2].partition(":")[0]) for line in lines[1:]]

    assert lines_in_doubt("gsm8k") == [3, 5, 6, 7]
    assert lines_in_doubt("math") == [3, 4, 6]
    assert lines_in_doubt("mine.py") == lines_in_doubt([{"use": "gsm8k", "data_sources": "other.csv"}]) == []
