from mechuq.data.pairs import read_pair_columns


def test_a_folder_keeps_the_spaces_of_answers_and_a_byte_order_mark_is_no_text(tmp_path):
    (tmp_path / "a.csv").write_text("clean,corrupted,right,wrong\na,b, c, d\n")
    (tmp_path / "b.jsonl").write_text('{"clean": "e", "corrupted": "f", "right": " g", "wrong": " h"}', "utf-8-sig")
    assert read_pair_columns(tmp_path, {})["right"] == [" c", " g"]
