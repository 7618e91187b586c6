"""Tables of file names and labels, and Parquet files of images."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import InputError
from tests.data_files import (
    CLASSES,
    IMAGES,
    LABELS,
    NAMES,
    ROWS,
    SPLIT_NAMES,
    SPLIT_SLICES,
    UNSPLIT,
    encode_png,
    isolated_directory,  # noqa: F401
    prepare_arrays,
    prepare_path,
    read_rows,
    write_file,
    write_images,
    write_table,
)

ONE_HOT_HEADER = "filename, " + ", ".join(f'"{name}"' for name in CLASSES) + "\n"


def write_labels(labels, heading="label"):
    write_images("{index}.png")
    write_table("labels.csv", '{index}.png,"{name}"\n', f"file,{heading}\n", rows=relabel_rows(labels))


def relabel_rows(labels):
    return [(index, labels[index % len(labels)], "train") for index in range(30)]


def write_parquet(path, rows=slice(30), names=CLASSES[::-1], **columns):
    cells = [{"bytes": encode_png(index), "path": f"{index}.png"} for index in range(30)[rows]]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {"image": cells, "label": 2 - LABELS[rows], **columns}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    table = pa.table({name: column for name, column in columns.items() if column is not None}, metadata=metadata)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=7)


@pytest.mark.parametrize(
    ("row", "header", "encoding"),
    [
        ('img/é {index}.png,"{name}"\n', "file,label\n", "utf-8"),
        ('img/é {index}.png,"{name}"\n', "", "utf-8"),
        ("{name};img\\é {index}.png;\r\n;;\r\n", "sep=;\r\nOur pets;;\r\n\r\nArt;Datei;\r\n", "cp1252"),
        ("{index}\té {index}.PNG\t {name} \t5\r\n", "\tFile Name\tClass\tWidth\r\n", "utf-16"),
        ('é {index},"{name}"\n', "id,breed\n", "utf-8-sig"),
        ('masks/long{index}.png,img/é {index}.png,"{name}"\n', "mask,image,label\n", "utf-8"),
        ("img/é {index}.png {name}\n", "", "utf-8"),
        ("é {index}.png,{one_hot}\n", ONE_HOT_HEADER, "utf-8"),
        ('{index},{label},"{name}",é {index}.png,me\n', "id,patient_id,diagnosis,file,source\n", "utf-8"),
        (
            '{index},"{name}",/data/upload/1/8f3a2b1c-é {index}.png,2.5\n',
            "annotation_id,choice,image,lead_time\n",
            "utf-8",
        ),
        ('https://example.invalid/a/%C3%A9%20{index}.png?key=1,"{name}"\n', "image,label\n", "utf-8"),
        ('C:\\Users\\me\\img\\é {index}.png,"[""{name}""]"\n', "image,labels\n", "utf-8"),
    ],
)
def test_csv_variants_give_the_same_rows(row, header, encoding):
    write_images("pets/img/é {index}.png")
    write_table("pets/labels.csv", row, header, encoding)
    assert read_rows("pets/labels.csv") == read_rows("pets") == UNSPLIT


def test_a_table_gives_the_same_digest_as_arrays_with_gaps_in_the_labels():
    write_labels(["10.0", "2.0", "700.0"])
    prepared = prepare_arrays(x=IMAGES, y=[10.0, 2.0, 700.0] * 10)
    assert prepared.classes == ("2", "10", "700")
    assert prepare_path("labels.csv").digest == prepared.digest


def create_label_studio_task(index, name):
    result = {"from_name": "kind", "type": "choices", "value": {"choices": [name]}}
    return {"id": index, "data": {"image": f"/data/upload/3/{index}.png"}, "annotations": [{"result": [result]}]}


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("metadata.jsonl", [{"file_name": f"{index}.png", "label": name} for index, name, _ in ROWS]),
        ("labels.json", [{f"{index}.png": name for index, name, _ in ROWS}]),
        ("labels.json", [{"labels": [[f"{index}.png", name] for index, name, _ in ROWS]}]),
        ("export.json", [[create_label_studio_task(index, name) for index, name, _ in ROWS]]),
        (
            "coco.json",
            [
                {
                    "images": [{"id": index, "file_name": f"{index}.png"} for index in range(30)],
                    "annotations": [{"image_id": index, "category_id": index % 3} for index in range(30)],
                    "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
                }
            ],
        ),
    ],
    ids=["lines", "mapping", "pairs", "label-studio", "coco"],
)
def test_json_variants_give_the_same_rows(name, documents):
    write_images("pets/img/{index}.png")
    write_file(f"pets/{name}", "\n".join(map(json.dumps, documents)))
    write_file("pets/package.json", '{"name": "pets", // not JSON')
    assert read_rows("pets") == UNSPLIT


def test_the_sheets_of_a_workbook_may_be_splits():
    from openpyxl import Workbook

    write_images("pets/{index}.png")
    workbook = Workbook()
    workbook.active.append(["About this data", "by us"])
    for split, rows in SPLIT_SLICES.items():
        sheet = workbook.create_sheet(split)
        for row in [["Pets"], [], ["Image", "Class"], *([f"{index}.png", index % 3] for index in range(30)[rows])]:
            sheet.append(row)
    workbook.save("pets/labels.xlsx")
    assert read_rows("pets/labels.xlsx") == [(index, str(index % 3), split) for index, _, split in ROWS]


@pytest.mark.parametrize(
    ("image", "row", "header"),
    [
        ("{index}", '{index}.png,"{name}",{Split}\n', "file,label,Split\n"),
        ("{index}", '{index}.png,"{name}",{split}\n', "file,kind,usage\n"),
        ("{split}/{index}", '{split}/{index}.png,"{name}"\n', "file,label\n"),
        ("{split}_images/{index}", '{index}.png,"{name}"\n', "file,label\n"),
    ],
)
def test_splits_from_a_column_or_from_paths_are_kept(image, row, header):
    write_images(f"pets/{image}.png")
    write_table("pets/labels.csv", row, header)
    assert read_rows("pets/labels.csv") == read_rows("pets") == ROWS


@pytest.mark.parametrize("row", ['{index}.png,"[{one_hot}]"\n', "{index}.png,{one_hot}\n"])
def test_one_hot_labels_without_names_are_numbered(row):
    write_images("{index}.png")
    write_table("labels.csv", row, "")
    assert read_rows("labels.csv") == relabel_rows(["0", "1", "2"])


@pytest.mark.parametrize("header", ["path,noisy_labels,is_valid\n", "path,label,val\n"])
def test_a_boolean_column_may_give_the_split(header):
    write_images("{index}.png")
    rows = [(index, name, str(split == "val")) for index, name, split in ROWS[:24]]
    write_table("labels.csv", '{index}.png,"{name}",{split}\n', header, rows=rows)
    assert read_rows("labels.csv") == ROWS[:24]


@pytest.mark.parametrize("path", ["{split}.csv", "{split}/_classes.csv", "annotations/{split}_labels.csv"])
def test_each_split_may_have_a_table_and_reuse_file_names(path):
    for split, rows in SPLIT_SLICES.items():
        for number, index in enumerate(range(30)[rows]):
            write_file(f"pets/{split}/{number}.png", encode_png(index))
        renumbered = [(number, name, split) for number, (_, name, _) in enumerate(ROWS[rows])]
        write_table(f"pets/{path.format(split=split)}", "{index}.png,{one_hot}\n", ONE_HOT_HEADER, rows=renumbered)
    assert read_rows("pets") == ROWS
    assert read_rows(f"pets/{path.format(split='test')}") == UNSPLIT[24:]


@pytest.mark.parametrize(
    ("row", "header"),
    [("", "file\n"), (",", "file,label\n"), (",-1", "file,label\n"), (",{label}", "file,camera\n")],
)
def test_an_unlabelled_test_table_is_left_out_with_a_note(row, header):
    write_images("pets/{split}/{index}.png", ROWS[:18] + ROWS[24:])
    write_table("pets/Training_set.csv", '{index}.png,"{name}"\n', rows=ROWS[:18])
    write_table("pets/Testing_set.csv", f"{{index}}.png{row}\n", header, rows=ROWS[24:])
    write_table("pets/sample_submission.csv", "{index}.png,0\n", rows=ROWS[24:])
    assert read_rows("pets") == ROWS[:18]
    assert "Testing_set.csv" in prepare_path("pets").notes[0]


@pytest.mark.parametrize("marker", ["#N/A", "nan", "NULL", "<NA>", "#VALUE!"])
def test_a_missing_value_marker_is_not_a_class(marker):
    write_labels(["cat", "dog", marker])
    prepared = prepare_path("labels.csv")
    assert prepared.classes == ("cat", "dog")
    assert prepared.notes == [f"Rows of labels.csv without a label were left out: 10 ({marker})."]


@pytest.mark.parametrize("marker", ["NA", "None", "-1"])
def test_a_marker_that_may_be_a_class_needs_a_setting(marker):
    write_labels(["0", "1", marker])
    with pytest.raises(InputError, match=f"line 4 has the label {marker}, .*data.missing_labels"):
        read_rows("labels.csv")
    assert read_rows("labels.csv", missing_labels=[]) == relabel_rows(["0", "1", marker])
    assert len(read_rows("labels.csv", missing_labels=marker)) == 20


@pytest.mark.parametrize("joined", ["cat|dog", "cat;bird", "cat dog", "cat, dog", "['cat', 'dog']"])
def test_joined_labels_are_refused_as_multi_label(joined):
    write_labels(["cat", "dog", joined])
    with pytest.raises(InputError, match=r"line 4 has several labels .*multi-label"):
        read_rows("labels.csv")


@pytest.mark.parametrize(
    "labels", [["hot dog", "dog", "hot pot"], ["maillot", "maillot, tank suit"], ["-1", "1"], ["+", "-"], ["none", "a"]]
)
def test_class_names_that_resemble_lists_or_markers_are_kept(labels):
    write_labels(labels)
    assert read_rows("labels.csv") == relabel_rows(labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n0.png,a\n1.png,\n", "line 3 .* has no label"),
        ("file,label\n0.png,a\n,b\n", "line 3 has no file name"),
        ("file,label\n0.png,a\n1.png,b,c\n", "line 3 has more cells"),
        ('file,label\n0.png,"a\n1.png,b\n2.png,b\n', "unclosed quote"),
        ("file,kind,colour\n0.png,a,b\n", "labels in: kind, colour. Set data.label_column"),
        ("left,right,label\n0.png,1.png,b\n", "several columns: left, right. Set data.file_column"),
        ("file,label,split\n0.png,a,later\n", "line 2 has the split 'later'"),
        ("file,label\n0.png,a\ngone.png,b\n", "gone.png: No such file"),
        ("file,label\n0.png,a\ntest/0.png,b\n", "test/0.png: No such file|training image of: b"),
        ("file,label\nfirst,a\n0.png,a\n1.png,b\n", "first: No such file"),
        ("file,x,y,z\n0.png,1,0,0\n1.png,0,1,1\n", r"line 3 has several labels \(y, z\), and multi-label"),
        ("file,label\n0.png,a\n0.png,b\n", "0.png has several labels .*multi-label"),
        ("file,id\n0.png,1\n1.png,2\n", "no column of labels"),
        ("file,weight\n0.png,0.5\n1.png,0.25\n", "no column of labels"),
        ("file,label\n", "no labelled images"),
        ("", "needs a column"),
    ],
)
def test_an_invalid_table_is_refused_with_the_cause(text, message):
    write_images("{index}.png", ROWS[:3])
    write_file("labels.csv", text)
    with pytest.raises(InputError, match=message):
        prepare_path("labels.csv")


@pytest.mark.parametrize("spelling", ["Cat", "cat.", "\N{FULLWIDTH LATIN SMALL LETTER C}at"])
def test_a_second_spelling_of_a_class_needs_a_setting(spelling):
    write_labels(["cat", "a", spelling, "A", "cat"])
    with pytest.raises(InputError, match=r"of 2\.png may be a misspelling of 'cat'"):
        read_rows("labels.csv")
    assert read_rows("labels.csv", merge_spellings=True) == relabel_rows(["cat", "a", "cat", "A", "cat"])
    assert read_rows("labels.csv", merge_spellings=False) == relabel_rows(["cat", "a", spelling, "A", "cat"])


def test_an_invalid_one_hot_cell_is_named():
    write_table("labels.csv", "{index}.png,{one_hot}\n", "file,a,b,c\nx.png,0,1?,0.0E+00\n")
    with pytest.raises(InputError, match=r"line 2 has '1\?' in the one-hot column b"):
        read_rows("labels.csv")


def test_settings_name_the_columns():
    write_images("{index}.png")
    write_table("t.csv", '0.png,{index},x{label},"{name}",{split},train\n', "file,Scan,label,2,phase,split\n")
    assert read_rows("t.csv", file_column="scan", label_column=2, split_column="phase") == ROWS
    with pytest.raises(InputError, match=r"data\.label_column is 'kind', but .* has the columns file, Scan"):
        read_rows("t.csv", label_column="kind")


def test_names_that_match_two_directories_need_a_setting():
    write_images("pets/photos/{index}.png")
    write_images("pets/masks/{index}.png")
    write_table("pets/labels.csv", '{index}.png,"{name}"\n')
    with pytest.raises(InputError, match=r"each of .*masks, .*photos.*data\.exclude"):
        read_rows("pets/labels.csv")
    assert read_rows("pets/labels.csv", exclude="masks") == UNSPLIT


def test_a_missing_file_is_not_replaced_by_one_from_another_directory():
    write_images("pets/photos/{index}.png", ROWS[1:])
    write_images("pets/masks/{index}.png", ROWS[:2])
    write_table("pets/labels.csv", '{index}.png,"{name}"\n')
    with pytest.raises(InputError, match=r"photos/0\.png: No such file"):
        prepare_path("pets/labels.csv")


def test_several_unsplit_tables_are_refused():
    write_images("pets/{index}.png")
    for name in ("old", "new"):
        write_table(f"pets/{name}.csv", '{index}.png,"{name}"\n')
    with pytest.raises(InputError, match=r"several tables of labels: new\.csv, old\.csv"):
        read_rows("pets")


def test_parquet_splits_come_from_a_column_or_from_file_names():
    write_parquet("column.parquet", split=SPLIT_NAMES, width=[5] * 30)
    shards = {"train-0-of-2-ab12": slice(9), "train-1-of-2-cd34": slice(9, 18), "validation": slice(18, 24)}
    for name, rows in (shards | {"test-0-of-1": slice(24, 30)}).items():
        write_parquet(f"hub/data/{name}.parquet", rows)
    assert read_rows("hub") == read_rows("column.parquet") == ROWS
    assert "not the file's numbering" in prepare_path("hub").notes[0]


@pytest.mark.parametrize("test_labels", [[-1, -1, None], None])
def test_an_unlabelled_parquet_split_is_left_out_with_a_note(test_labels):
    write_parquet("hub/train.parquet", id=range(30))
    write_parquet("hub/test.parquet", slice(3), label=test_labels, id=range(3))
    assert read_rows("hub") == UNSPLIT
    assert "test.parquet" in prepare_path("hub").notes[0]


def test_a_second_parquet_test_set_is_not_merged():
    for name, rows in zip(("train", "test_ood", "test"), SPLIT_SLICES.values(), strict=True):
        write_parquet(f"hub/{name}-00000-of-00001.parquet", rows)
    assert read_rows("hub") == ROWS[:18] + ROWS[24:]
    assert "test_ood" in prepare_path("hub").notes[0]


@pytest.mark.parametrize("pattern", ["{}/train.parquet", "{}/0000.parquet", "{}-train.parquet"])
def test_parquet_configurations_are_not_merged(pattern):
    for configuration in ("set10", "set100"):
        write_parquet(f"hub/{pattern.format(configuration)}")
    with pytest.raises(InputError, match=r"set10.*, set100.*data\.exclude"):
        read_rows("hub")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": None, "id": LABELS}, "no column of labels"),
        ({"label": None, "number": range(30)}, "no column of labels"),
        ({"label": [[0, 1]] * 30}, "multi-label"),
    ],
)
def test_parquet_without_one_label_for_each_image_is_refused(columns, message):
    write_parquet("set.parquet", names=None, **columns)
    with pytest.raises(InputError, match=message):
        read_rows("set.parquet")


@pytest.mark.parametrize("create_cell", [str, lambda path: {"bytes": None, "path": path}])
def test_parquet_may_refer_to_files_whose_changes_are_noticed(create_cell):
    write_images("img/{index}.png")
    cells = [create_cell(f"img/{index}.png") for index in range(30)]
    pq.write_table(pa.table({"img": cells, "kind": NAMES}), "set.parquet")
    assert read_rows("set.parquet") == UNSPLIT
    digest = prepare_path("set.parquet").digest
    write_file("img/0.png", encode_png(1))
    assert prepare_path("set.parquet").digest != digest


@pytest.mark.parametrize("name", ["set.npz", "set.parquet", "set.xlsx"])
def test_a_truncated_file_is_refused(name):
    write_file(name, b"PK\3\4" + bytes(100))
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read_rows(name)
