import functools
import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading

import numpy as np
import pytest
import torch
import torchvision
from cases import pixels, write_cifar, write_mnist, write_pictures
from composer import algorithms
from composer.models import ComposerClassifier
from PIL import Image, ImageOps
from scipy import stats
from support import largest_difference, write_h5
from torchvision import transforms
from torchvision.transforms.v2 import functional
from training import train
from writers import write_mds, write_tars

from loaderspec import DataError, DataWarning, Loader
from loaderspec._pictures import Decoding
from loaderspec._pictures import augment as _augment
from loaderspec._storage import File
from loaderspec.datasets import cifar10, hdf5_images, imagefolder, mds, mnist, webdataset
from loaderspec.specs._order import below
from loaderspec.specs._runtime import cursor_of

CIFAR, IMAGENET = ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def whole(spec):
    """All rows in stored order, and their keys."""
    loader = Loader(spec._replace(shuffle=False, drop_last=False), 10**5)
    [(images, labels)] = loader
    return images, labels, cursor_of(loader).step.rows.keys


def normalised(picture, statistics):
    image = picture / 255 if torch.is_tensor(picture) else transforms.functional.to_tensor(picture)
    return functional.normalize(image, *statistics)


def test_mnist_equals_torchvisions(real_data, tmp_path):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for file in (real_data / "mnist").glob("*.gz"):
        for split in "t10k", "train":
            (tmp_path / "MNIST/raw" / file.stem.replace("t10k", split)).write_bytes(gzip.decompress(file.read_bytes()))
    theirs = torchvision.datasets.MNIST(tmp_path, train=False)
    images, labels, _ = whole(mnist.spec(real_data / "mnist", train=False))
    assert torch.equal(labels, theirs.targets)
    assert (images[:, 0] - theirs.data / 255).abs().max() < 1e-5


@pytest.mark.parametrize("source", ["cifar", "hdf5"])
def test_crop_and_flip_equal_torchvisions(tmp_path, source):
    data = pixels(6, 60, 3072)[:5].reshape(-1, 3, 32, 32)
    path = write_h5(tmp_path / "a.h5", images=data.transpose(0, 2, 3, 1), labels=np.zeros(300, int))
    options = {"crop_padding": 4, "flip": True, "mean": CIFAR[0], "std": CIFAR[1]}
    images, _, keys = whole(
        cifar10.spec(write_cifar(tmp_path, 60)) if source == "cifar" else hdf5_images.spec(path, **options)
    )
    offsets, flips = below(keys[:, None], np.arange(1, 3), 9), _augment.flips(keys)
    for image, original, (top, left), flip in zip(images, data, offsets.tolist(), flips, strict=True):
        expected = functional.crop(functional.pad(Image.fromarray(original.transpose(1, 2, 0)), 4), top, left, 32, 32)
        assert (image - normalised(functional.hflip(expected) if flip else expected, CIFAR)).abs().max() < 1e-5
    assert stats.chisquare(np.bincount(offsets.ravel(), minlength=9)).pvalue > 1e-3
    assert stats.binomtest(int(flips.sum()), 300).pvalue > 1e-3


def test_real_pictures_equal_torchvisions(real_data, tmp_path):
    (tmp_path / "a").mkdir()
    for file in (real_data / "images").iterdir():
        shutil.copy(file, tmp_path / "a" / file.name.upper())
    (tmp_path / "a/._ROCKET.JPG").write_text("stray")
    pictures = [
        ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in sorted((tmp_path / "a").glob("[A-Z]*G"))
    ]
    with pytest.warns(DataWarning, match="passed over"):
        centred, (cropped, _, keys) = (
            whole(imagefolder.spec(tmp_path, train=False))[0],
            whole(imagefolder.spec(tmp_path)),
        )
    assert len(pictures) == 7
    for picture, centre, crop, key, flip in zip(
        pictures, centred, cropped, keys.tolist(), _augment.flips(keys), strict=True
    ):
        assert (
            centre - normalised(functional.center_crop(functional.resize(picture, 256), 224), IMAGENET)
        ).abs().max() < 1e-5
        left, top, right, bottom = _augment.random_box(key, *picture.size)
        expected = functional.resized_crop(picture, top, left, bottom - top, right - left, [224, 224])
        assert (crop - normalised(functional.hflip(expected) if flip else expected, IMAGENET)).abs().max() < 1e-5


@pytest.mark.parametrize("size", [(500, 375), (600, 60)])
def test_random_boxes_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    theirs = [
        transforms.RandomResizedCrop.get_params(Image.new("L", size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)
    ]
    ours = [
        (top, left, bottom - top, right - left)
        for left, top, right, bottom in (_augment.random_box(key, *size) for key in range(1000))
    ]
    assert min(stats.ks_2samp(first, second).pvalue for first, second in zip(zip(*ours), zip(*theirs))) > 1e-3


def test_the_index_follows_the_folder_and_a_damaged_image_is_named(tmp_path):
    nested = write_pictures(tmp_path) / "train/class1/nested"
    nested.mkdir()
    assert len(imagefolder.spec(tmp_path).dataset) == 12
    (nested / "cut.jpg").write_bytes((tmp_path / "train/class0/0.jpg").read_bytes()[:900])
    with pytest.raises(DataError, match=r"Row 12 \(.*nested/cut.jpg\) could not be read"):
        whole(imagefolder.spec(tmp_path))
    shutil.rmtree(tmp_path / "val/class0")
    assert set(whole(imagefolder.spec(tmp_path, train=False, label_names=["class0", "class1"]))[1].tolist()) == {1}


class Command:
    def __reduce__(self):
        return os.getcwd, ()


def test_bad_published_files_are_named(tmp_path):
    (write_cifar(tmp_path) / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": Command()}))
    with pytest.raises(DataError, match="test_batch .* refers to posix.getcwd"):
        cifar10.spec(tmp_path, train=False)
    with pytest.raises(DataError, match="download=True"):
        mnist.spec(tmp_path)
    os.truncate(write_mnist(tmp_path) / "MNIST/raw/train-images-idx3-ubyte", 500)
    with pytest.raises(DataError, match="ubyte is truncated"):
        mnist.spec(tmp_path)


def test_download_from_a_local_server(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(write_cifar(tmp_path) / "cifar-10-batches-py", "cifar-10-batches-py")
    for file in (write_mnist(tmp_path) / "MNIST/raw").iterdir():
        (tmp_path / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in tmp_path.glob("*.gz")}
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", f"{address}cifar.tar.gz")
            monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", sums["cifar.tar.gz"])
            monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{address}gone/", address])
            monkeypatch.setattr(torchvision.datasets.MNIST, "resources", list(sums.items()))
            assert [len(module.spec(tmp_path / "new", download=True).dataset) for module in (cifar10, mnist)] == [
                20,
                23,
            ]
        finally:
            server.shutdown()


@pytest.mark.parametrize("source", ["cifar", "folder"])
@pytest.mark.parametrize(
    "make",
    [
        algorithms.RandAugment,
        algorithms.AugMix,
        algorithms.ColOut,
        functools.partial(algorithms.ColOut, batch=False),
        algorithms.MixUp,
        algorithms.CutMix,
        algorithms.ProgressiveResizing,
    ],
)
@pytest.mark.slow_except("*-cifar")
def test_composers_algorithms_take_effect(tmp_path, source, make):
    write_pictures(write_cifar(tmp_path))

    def run(*chosen, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 10, 3), torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten()]
        spec = cifar10.spec(tmp_path) if source == "cifar" else imagefolder.spec(tmp_path, crop_size=32)
        return train(
            ComposerClassifier(torch.nn.Sequential(*layers), 10),
            spec,
            algorithms=chosen,
            device_train_microbatch_size=6,
            **options,
        )

    assert largest_difference(run(), run(make())) > 1e-3
    assert largest_difference(run(make()), run(make(), num_workers=1)) == 0


def test_splits_are_told_from_classes(tmp_path):
    (write_pictures(tmp_path) / "train").rename(tmp_path / "Training")
    (tmp_path / "Training/class0").rename(tmp_path / "Training/train")
    for path in tmp_path, tmp_path / "Training":
        assert imagefolder.spec(path).dataset.label_names == ["class1", "train"]


def crops_of(folder, count, quick):
    spec = imagefolder.spec(folder, crop_size=32, quick_resize=quick)
    return Loader(spec._replace(prefetch_fn=None), count).peek()[0].int()


def noise(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize(("turn", "mode"), [(1, "RGB"), (3, "RGB"), (6, "RGB"), (1, "L")])
def test_a_large_jpeg_is_decoded_smaller_and_gives_nearly_the_same_crops(tmp_path, turn, mode):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = turn
    for index in range(4):
        noise(30, 40 + index).resize((2403, 1801)).convert(mode).save(tmp_path / f"a/{index}.jpg", exif=exif)
    moved = (crops_of(tmp_path, 4, quick=True) - crops_of(tmp_path, 4, quick=False)).abs()
    # An edge moves by less than a reduced pixel, which is 4 of the 60 in which this picture may go from black to white.
    assert moved.max() <= 255 * 4 / 60 and moved.float().mean() < 2.5
    picture = Decoding().reducible(File(tmp_path / "a/0.jpg"))
    assert picture.crop((0, 0, 1600, 1200), least=256).shape == pytest.approx((300, 400, 4), abs=1)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_quick_resizing_is_within_a_grey_level_of_pillows(tmp_path, suffix):
    (tmp_path / "a").mkdir()
    for index, size in enumerate([(90, 70), (20, 31), (1, 1), (32, 200)] * 3):
        noise(*size).save(tmp_path / f"a/{index}.{suffix}")
    assert (crops_of(tmp_path, 12, quick=False) - crops_of(tmp_path, 12, quick=True)).abs().max() == 1


def test_quick_resizing_reads_every_kind_of_jpeg_as_pillow_does(tmp_path):
    (folder := tmp_path / "a").mkdir()
    picture, turned = noise(91, 67), Image.Exif()
    turned[0x0112] = 6
    kinds = [{"progressive": True}, {"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}, {"exif": turned}]
    for index, options in enumerate(kinds):
        picture.save(folder / f"{index}.jpg", **options)
    for mode in "L", "CMYK":
        picture.convert(mode).save(folder / f"{mode}.jpg")
    picture.save(folder / "misnamed.jpg", "PNG")
    whole = (folder / "1.jpg").read_bytes()
    (folder / "stray_bytes.jpg").write_bytes(whole.replace(b"\xff\xda", b"\0\0\0\xff\xda"))
    assert (crops_of(tmp_path, 9, quick=False) - crops_of(tmp_path, 9, quick=True)).abs().max() <= 1
    (folder / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(Exception, match="(?s)cut.jpg.*truncated"):
        crops_of(tmp_path, 10, quick=True)


@pytest.fixture
def makers(tmp_path):
    """Each picture dataset's spec function, with the arguments that make it crop or flip at random."""
    rows = [{"png": Image.fromarray(picture), "cls": index % 2} for index, picture in enumerate(pixels(7, 9, 8, 3))]
    write_mds(tmp_path / "mds", {"png": "png", "cls": "int"}, rows)
    stored = write_h5(tmp_path / "a.h5", images=pixels(7, 9, 8, 3), labels=np.arange(7) % 2)
    return [
        functools.partial(cifar10.spec, write_cifar(tmp_path)),
        functools.partial(imagefolder.spec, write_pictures(tmp_path / "p"), crop_size=4, quick_resize=True),
        functools.partial(hdf5_images.spec, stored, crop_padding=1, flip=True),
        functools.partial(hdf5_images.spec, stored, crop_size=4),
        functools.partial(mds.spec, tmp_path / "mds", crop_size=4, label_col="cls"),
        functools.partial(webdataset.spec, write_tars(tmp_path / "tars", rows, a_tar=4), crop_size=4, label_col="cls"),
    ]


def test_datasets_say_that_they_augment_and_augment_false_ends_it(makers):
    for make in makers:
        for spec, is_augmented in (make(), True), (make(augment=False), False), (make(train=False), False):
            first, second = (Loader(spec._replace(shuffle=False), 4, seed=seed).peek()[0] for seed in (1, 2))
            assert spec.dataset.is_augmented == is_augmented != torch.equal(first, second)


def test_held_out_pictures_keep_their_last_batch(makers):
    for make in makers:
        assert [make().drop_last, make(train=False).drop_last] == [True, False]
        assert make(train=False, drop_last=True).drop_last
