"""`audio` gives the samples that soundfile and soxr give, wherever the clips lie."""

import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import soxr
from cases import write_lines
from chatting import tiny_tokenizer, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from support import no_warnings, whole
from writers import write_mds

from loaderspec import DataError, Loader
from loaderspec.datasets import audio, split
from loaderspec.extend import check_contract
from loaderspec.specs._contract import traits_of

CODINGS = [
    *(("wav", "WAV", subtype) for subtype in ("PCM_16", "PCM_24", "PCM_U8", "FLOAT", "ULAW")),
    ("wav", "WAVEX", "PCM_16"),
    ("wav", "RF64", "PCM_16"),
    ("flac", "FLAC", "PCM_16"),
    ("flac", "FLAC", "PCM_24"),
    ("ogg", "OGG", "VORBIS"),
    ("opus", "OGG", "OPUS"),
    ("mp3", "MP3", "MPEG_LAYER_III"),
]


def noise(frames, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (frames, channels))


def clips_of(batch):
    assert all(not clip[length:].any() for clip, length in zip(batch["audio"], batch["lengths"]))
    return [clip[:length].numpy() for clip, length in zip(batch["audio"], batch["lengths"])]


@settings(max_examples=80)
@given(
    coding=st.sampled_from(CODINGS),
    sizes=st.lists(st.integers(50, 5000), min_size=1, max_size=3),
    channels=st.integers(1, 2),
    stored_rate=st.sampled_from([8000, 16000, 48000]),
)
def test_samples_are_soundfiles_mixed_down_and_resampled(tmp_path_factory, coding, sizes, channels, stored_rate):
    folder, (suffix, kind, subtype), expected = tmp_path_factory.mktemp("clips"), coding, []
    for number, size in enumerate(sizes):
        soundfile.write(folder / f"{number}.{suffix}", noise(size, channels), stored_rate, subtype, format=kind)
        mono = soundfile.read(folder / f"{number}.{suffix}", dtype="float32", always_2d=True)[0].mean(axis=1)
        expected.append(mono if stored_rate == 16000 else soxr.resample(mono, stored_rate, 16000))
    for found, truth in zip(clips_of(whole(audio.spec(folder, sample_rate=16000))), expected, strict=True):
        np.testing.assert_allclose(found, truth, atol=1e-6, strict=True)


@pytest.mark.parametrize("kept", [0.1, 0.6, 0.97])
@pytest.mark.parametrize(("suffix", "kind", "subtype"), CODINGS)
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix, kind, subtype, kept):
    path = tmp_path / f"clip.{suffix}"
    soundfile.write(path, noise(32000), 16000, subtype, format=kind)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match=f"clip.{suffix}.*cut short"):
        whole(audio.spec(tmp_path, sample_rate=16000))


def write_clips(folder, sizes):
    (folder / "clips").mkdir()
    for number, size in enumerate(sizes):
        soundfile.write(folder / f"clips/{number}.wav", noise(size, seed=number), 8000)
    return [{"audio": f"clips/{number}.wav", "text": "a" + " b" * (number % 3)} for number in range(len(sizes))]


def stored_as(kind, folder, rows):
    """Returns the path and the options for reading the rows in that form."""
    rows = [{**row, "kind": "ba"[number % 2]} for number, row in enumerate(rows)]
    with_bytes = [{**row, "audio": (folder / row["audio"]).read_bytes()} for row in rows]
    if kind == "nemo":
        renamed = [{"audio_filepath": str(folder / row.pop("audio")), "duration": 1, **row} for row in rows]
        return write_jsonl(folder / "manifest.json", renamed), {}
    if kind == "audiofolder":
        write_lines(folder / "metadata.csv", ["file_name,text,kind", *(",".join(row.values()) for row in rows)])
        return folder, {}
    if kind == "common voice":
        lines = ["path\ttext\tkind", *("\t".join(row.values()).removeprefix("clips/") for row in rows)]
        return write_lines(folder / "train.tsv", lines), {"root": folder / "clips"}
    if kind == "mds":
        return write_mds(folder / "mds", {"audio": "bytes", "text": "str", "kind": "str"}, with_bytes), {}
    if kind == "tar":
        with tarfile.open(folder / "a.tar", "w") as tar:
            for number, row in enumerate(with_bytes):
                for suffix, data in ("wav", row.pop("audio")), ("json", json.dumps(row).encode()):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return folder / "a.tar", {"text_col": "json.text", "label_col": "json.kind"}
    if kind == "hugging face":
        with_bytes = [{**row, "audio": {"bytes": row["audio"], "path": "x.wav"}} for row in with_bytes]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(with_bytes), folder / "a.parquet", row_group_size=5)
    return folder / "a.parquet", {}


@pytest.mark.parametrize("kind", ["nemo", "audiofolder", "common voice", "mds", "tar", "parquet", "hugging face"])
@pytest.mark.slow_except("audiofolder", "parquet")
def test_clips_read_alike_wherever_they_lie_and_are_batched_by_seconds(tmp_path, kind):
    rows = write_clips(tmp_path, [40 + 16 * (7 * number % 12) for number in range(12)])
    path, options = stored_as(kind, tmp_path, rows)
    options = {"sample_rate": 8000, "text_col": "text", "label_col": "kind", "drop_last": False, **options}
    with no_warnings():
        batch = whole(audio.spec(path, **options))
    for clip, row in zip(clips_of(batch), rows, strict=True):
        assert (clip == soundfile.read(tmp_path / row["audio"])[0]).all()
    assert batch["text"] == [row["text"] for row in rows]
    assert batch["labels"].tolist() == [1, 0] * 6
    batches = list(Loader(audio.spec(path, max_seconds=0.06, **options), 12))
    assert all(each["audio"].numel() <= 480 for each in batches)
    assert sorted(int(length) for each in batches for length in each["lengths"]) == sorted(batch["lengths"].tolist())
    assert len(batches) < 7
    check_contract(lambda: audio.spec(path, **options))


def test_class_folders_give_labels(tmp_path):
    for number, name in enumerate(["dog", "cat", "dog"]):
        (tmp_path / name).mkdir(exist_ok=True)
        soundfile.write(tmp_path / name / f"{number}.flac", noise(10 + number), 8000)
    spec = audio.spec(tmp_path, sample_rate=8000)
    assert (whole(spec)["lengths"].tolist(), whole(spec)["labels"].tolist()) == ([11, 10, 12], [0, 1, 1])
    assert spec.dataset.label_names == ["cat", "dog"]
    (tmp_path / "dog/3.m4a").write_bytes(b"sound")
    with pytest.raises(DataError, match="3.m4a"):
        audio.spec(tmp_path, sample_rate=8000)


def test_a_transcripts_tokens_are_padded_with_no_loss_and_counted(tmp_path):
    rows, tokenizer = write_clips(tmp_path, [9, 8, 7]), tiny_tokenizer()
    spec = audio.spec(write_jsonl(tmp_path / "a.jsonl", rows), sample_rate=8000, text_col="text", tokenizer=tokenizer)
    batch, expected = whole(spec), [tokenizer(row["text"])["input_ids"] for row in rows]
    assert [ids[ids != -100].tolist() for ids in batch["labels"]] == expected
    assert traits_of(spec.dataset).count_loss_tokens(batch) == sum(map(len, expected))


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_row_may_be_a_part_of_its_file_and_is_never_read_whole_by_mistake(tmp_path, suffix):
    soundfile.write(tmp_path / f"a.{suffix}", noise(8000), 8000)
    rows = [{"audio": f"a.{suffix}", "offset": start, "duration": 0.25} for start in (0.5, 0.125, 0.9)]
    path, truth = write_jsonl(tmp_path / "a.jsonl", rows[:2]), soundfile.read(tmp_path / f"a.{suffix}")[0]
    with pytest.raises(DataError, match="Set start_col='offset'"):
        audio.spec(path, sample_rate=8000)
    options = {"sample_rate": 8000, "start_col": "offset", "duration_col": "duration"}
    assert (whole(audio.spec(path, **options))["audio"].numpy() == [truth[4000:6000], truth[1000:3000]]).all()
    with pytest.raises(DataError, match="up to 1.15 s, but has only 1 s"):
        whole(audio.spec(write_jsonl(tmp_path / "b.jsonl", rows), **options))


def test_speakers_are_held_out_by_a_column_of_the_manifest(tmp_path):
    rows = [{**row, "speaker": number % 4} for number, row in enumerate(write_clips(tmp_path, range(8, 20)))]
    spec = audio.spec(write_jsonl(tmp_path / "a.jsonl", rows), sample_rate=8000)
    lengths = whole(split.spec(spec, fractions=[0.75, 0.25], part=1, groups="speaker"))["lengths"]
    assert (len(lengths), len(set((lengths % 4).tolist()))) == (3, 1)


def test_a_missing_clip_and_one_over_the_budget_are_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", write_clips(tmp_path, [80, 8000, 80]))
    with pytest.raises(DataError, match="1.wav lasts 1.0 s"):
        audio.spec(path, sample_rate=8000, max_seconds=0.5)
    (tmp_path / "clips/2.wav").unlink()
    with pytest.raises(DataError, match="2.wav"):
        whole(audio.spec(path, sample_rate=8000, max_seconds=9))


@pytest.mark.parametrize(("kind", "place"), [("audiofolder", "metadata.csv, line 3"), ("parquet", "a.parquet")])
def test_an_empty_transcript_is_taught_only_if_asked(tmp_path, kind, place):
    rows = write_clips(tmp_path, [9, 9])
    path, _ = stored_as(kind, tmp_path, [rows[0], {**rows[1], "text": ""}])
    with pytest.raises(DataError, match=f"{place}.*its transcript is empty"):
        whole(audio.spec(path, sample_rate=8000, text_col="text"))
    assert whole(audio.spec(path, sample_rate=8000, text_col="text", keep_empty_text=True))["text"] == ["a", ""]


@pytest.mark.parametrize("kind", ["joined mp3", "joined ogg", "mp3 without its length"])
def test_a_file_whose_end_would_not_be_decoded_is_refused(tmp_path, kind):
    suffix = "ogg" if "ogg" in kind else "mp3"
    # The rate of bits at its start is far above the rest's.
    wave = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 20_000), np.zeros(200_000)])
    soundfile.write(path := tmp_path / f"a.{suffix}", wave, 44_100)
    data = path.read_bytes()
    path.write_bytes(data + b"TAG" + bytes(125) if suffix == "mp3" else data)
    assert whole(audio.spec(tmp_path, sample_rate=44_100))["lengths"].tolist() == [220_000]
    # From a frame on that has the noise in it, and not the length.
    path.write_bytes(data * 2 if "joined" in kind else data[data.index(b"\xff\xfb", 2000) :])
    with pytest.raises(DataError, match=f"a.{suffix}.*only its first"):
        whole(audio.spec(tmp_path, sample_rate=44_100))


def test_one_folder_of_clips_is_not_taken_for_a_class(tmp_path):
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/a.wav", np.zeros(100), 8000)
    with pytest.raises(DataError, match="would be the only class"):
        audio.spec(tmp_path, sample_rate=8000)
