"""Windows over a table and over Zarr, clips of sound, and JPEGs that a table lists, each beside a DataLoader."""

from harness import contender, memory, passes, table, torch_loader, workers
from suite_images import finishing, write_jpegs

SERIES, STEPS, CHANNELS, PAST, FUTURE = 500, 4000, 7, 96, 24
MAPS, MAP_STEPS, CLIPS = (2400, 64, 128), 6, 300
TABLE = "Windows of 96 and 24 steps over a table, batch 256"
FULL = "Windows of 6 maps from Zarr, 1 step a chunk, fully shuffled, batch 16"
FULL_24 = "The same with 24 steps a chunk"
BLOCKS = "The same with 24 steps a chunk, in blocks"
WAV, FLAC = "WAV clips, batch 16", "FLAC clips, batch 16"
LISTED = "JPEGs that a CSV lists, random resized crop, batch 64"


def write_series(path, count):
    import numpy as np
    import pyarrow
    import pyarrow.parquet

    values = np.random.default_rng(0).standard_normal((CHANNELS, count * STEPS), np.float32)
    columns = {"series": np.arange(count).repeat(STEPS), "time": np.tile(np.arange(STEPS), count)}
    pyarrow.parquet.write_table(pyarrow.table(columns | {f"x{at}": own for at, own in enumerate(values)}), path)


def write_maps(path, chunk_steps, times=1):
    import numpy as np
    import xarray

    random = np.random.default_rng(0)
    heat = 280 + random.standard_normal(MAPS, np.float32).cumsum(axis=2)
    packing = {"dtype": "int16", "scale_factor": np.float32(0.01), "add_offset": np.float32(280), "_FillValue": -32767}
    encoding = {"heat": {**packing, "chunks": (chunk_steps, *MAPS[1:])}}
    xarray.Dataset({"heat": (("time", "lat", "lon"), np.tile(heat, (times, 1, 1)))}).to_zarr(path, encoding=encoding)


def write_clips(folder, suffix, times=1):
    import numpy as np
    import soundfile

    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(CLIPS * times):
        # Noise that is smoothed compresses about as speech does.
        wave = np.convolve(random.standard_normal(int(16_000 * random.uniform(2, 9.2))), np.hanning(16) / 80)
        soundfile.write(folder / f"{number}.{suffix}", wave, 16_000)


def write_listing(path, pictures, times=1):
    path.write_text("image,label\n" + times * "".join(f"{each},{each.parent.name}\n" for each in pictures))


def prepare(folder):
    write_jpegs(folder)
    write_maps(folder / "chunks1.zarr", 1)
    write_clips(folder / "flac1", "flac")
    for times in 1, 10:
        write_series(folder / f"series{times}.parquet", SERIES * times)
        write_maps(folder / f"maps{times}.zarr", 24, times)
        write_clips(folder / f"wav{times}", "wav", times)
        write_listing(folder / f"pictures{times}.csv", sorted(folder.glob("train/*/*.jpg")), times)


def our_series(path):
    from loaderspec.datasets import tabular, windows

    source = tabular.spec(path, columns=[f"x{at}" for at in range(CHANNELS)])
    return windows.spec(source, past=PAST, future=FUTURE, groups="series", time="time"), 256


def our_maps(path, order=None):
    from loaderspec.datasets import arrays, windows

    return windows.spec(arrays.spec(path, order=order), past=MAP_STEPS), 16


def our_clips(path):
    from loaderspec.datasets import audio

    return audio.spec(path, sample_rate=16_000), 16


def our_pictures(path):
    from loaderspec.datasets import images

    return images.spec(path, image_col="image", label_cols="label", quick_resize=True), 64


def loaded(spec, size):
    from loaderspec import Loader

    return passes(Loader(spec, size), size)


class Rows:
    """A dataset as people write one for a DataLoader."""

    def __init__(self, count, read):
        self.count, self.read = count, read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


@contender(TABLE, "loaderspec")
def table_windows(folder):
    return loaded(*our_series(folder / "series1.parquet"))


@contender(TABLE, "DataLoader, NumPy slices", settings=workers(0, 2, 3))
def numpy_windows(folder, workers):
    import numpy as np
    import pyarrow.parquet

    columns = pyarrow.parquet.read_table(folder / "series1.parquet").columns[2:]
    values = np.stack([column.to_numpy() for column in columns], axis=1).reshape(SERIES, STEPS, CHANNELS)
    a_series = STEPS - PAST - FUTURE + 1

    def read(index):
        series, start = divmod(index, a_series)
        return values[series, start : start + PAST], values[series, start + PAST : start + PAST + FUTURE]

    return passes(torch_loader(Rows(SERIES * a_series, read), 256, workers), 256)


def xarray_windows(path, workers):
    import xarray

    heat = xarray.open_zarr(path, chunks=None)["heat"]
    rows = Rows(len(heat) - MAP_STEPS + 1, lambda start: heat[start : start + MAP_STEPS].values)
    return passes(torch_loader(rows, 16, workers), 16)


@contender(FULL, "loaderspec")
def zarr_by_steps(folder):
    return loaded(*our_maps(folder / "chunks1.zarr"))


@contender(FULL, "DataLoader, xarray", settings=workers(0, 2, 3))
def xarray_by_steps(folder, workers):
    return xarray_windows(folder / "chunks1.zarr", workers)


# The larger store, since all the chunks of the smaller are held once they are decoded.
@contender(FULL_24, "loaderspec", settings=[{"order": "full"}])
def zarr_by_days(folder, order):
    return loaded(*our_maps(folder / "maps10.zarr", order))


@contender(FULL_24, "DataLoader, xarray", settings=workers(0, 2, 3))
def xarray_by_days(folder, workers):
    return xarray_windows(folder / "maps10.zarr", workers)


@contender(BLOCKS, "loaderspec")
def zarr_in_blocks(folder):
    return zarr_by_days(folder, None)


@contender(BLOCKS, "DataLoader, xarray, fully shuffled", settings=workers(0, 2, 3))
def xarray_again(folder, workers):
    return xarray_by_days(folder, workers)


def soundfile_clips(folder, workers):
    import soundfile
    import torch

    def collate(clips):
        return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), torch.tensor(list(map(len, clips)))

    paths = sorted(folder.iterdir())
    rows = Rows(len(paths), lambda index: torch.from_numpy(soundfile.read(paths[index], dtype="float32")[0]))
    return passes(torch_loader(rows, 16, workers, collate_fn=collate), 16)


@contender(WAV, "loaderspec")
def wav(folder):
    return loaded(*our_clips(folder / "wav1"))


@contender(WAV, "DataLoader, soundfile", settings=workers(0, 2, 3))
def soundfile_wav(folder, workers):
    return soundfile_clips(folder / "wav1", workers)


@contender(FLAC, "loaderspec")
def flac(folder):
    return loaded(*our_clips(folder / "flac1"))


@contender(FLAC, "DataLoader, soundfile", settings=workers(0, 2, 3))
def soundfile_flac(folder, workers):
    return soundfile_clips(folder / "flac1", workers)


@contender(LISTED, "loaderspec, with quick_resize")
def listed(folder):
    return loaded(*our_pictures(folder / "pictures1.csv"))


@contender(LISTED, "DataLoader, torchvision", settings=workers(0, 2, 3))
def torchvision_listed(folder, workers):
    from PIL import Image
    from torchvision import transforms

    lines = [line.split(",") for line in (folder / "pictures1.csv").read_text().splitlines()[1:]]
    transform = transforms.Compose([transforms.RandomResizedCrop(224), *finishing()])
    rows = Rows(len(lines), lambda at: (transform(Image.open(lines[at][0]).convert("RGB")), int(lines[at][1])))
    return passes(torch_loader(rows, 64, workers), 64)


GROWING = {
    "Windows over a table": (our_series, "series{}.parquet"),
    "Windows of maps": (our_maps, "maps{}.zarr"),
    "WAV clips": (our_clips, "wav{}"),
    "Listed JPEGs": (our_pictures, "pictures{}.csv"),
}


@table(
    "Memory of windows, arrays, audio and listed pictures",
    settings=[{"work": work, "times": times} for work in GROWING for times in (1, 10)],
)
def growth(folder, work, times):
    import time

    import loaderspec.datasets.images  # noqa: F401
    from loaderspec import Loader

    make, name = GROWING[work]
    before, most, began = memory(), 0, time.perf_counter()
    spec, size = make(folder / name.format(times))
    to_open = time.perf_counter() - began
    for _ in Loader(spec, size).epochs(10**6):
        most = max(most, memory())
        if time.perf_counter() - began > to_open + 6:
            break
    cells = {"Rows": f"{len(spec.dataset):,}", "Seconds to open": round(to_open, 1)}
    return {"Work": work, **cells, "Most private MiB while reading": round(most - before)}
