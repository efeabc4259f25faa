"""Pixels of any depth, with extra bands, pages or alpha, and whatever a transform returns, are right or refused."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from cases import pixels
from PIL import Image, TiffImagePlugin
from support import whole, write_h5
from torchvision import transforms
from writers import write_mds, write_tars

from loaderspec import DataError, Loader
from loaderspec.datasets import hdf5_images, imagefolder, mds, webdataset

RAMP = np.arange(256).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def encoded(picture, kind="png", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def deep_png(values):
    """Pillow cannot write colour of 16 bits."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = struct.pack(">2I5B", *values.shape[1::-1], 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def raw_tiff(values, extra_samples=(), is_deflated=False, tags=None):
    given = tags or {}
    height, width, bands = values.shape
    data, tags = zlib.compress(values) if is_deflated else values.tobytes(), TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: width, 257: height, 258: (8 * values.itemsize,) * bands, 259: 8 if is_deflated else 1, 262: 2})
    tags.update({273: 0, 277: bands, 278: height, 279: len(data)} | ({338: extra_samples} if extra_samples else {}))
    tags.update(given)
    return b"II*\0\x08\0\0\0" + tags.tobytes(8) + data


@pytest.fixture(params=["folder", "mds", "tar"])
def spec_of(request, tmp_path_factory):
    """Makes a spec of `(images, labels)` whose one row is a file of these bytes, of 16 by 16 pixels."""

    def make(data, **options):
        folder, options = tmp_path_factory.mktemp("p"), {"crop_size": 16, "resize_size": 0, "augment": False, **options}
        if request.param == "mds":
            write_mds(folder, {"x": "bytes", "y": "int"}, [{"x": data, "y": 0}])
            return mds.spec(folder, image_cols="x", label_col="y", **options)
        if request.param == "tar":
            return webdataset.spec(write_tars(folder, [{"png": data, "cls": 0}], 1), label_col="cls", **options)
        (folder / "a").mkdir()
        (folder / "a/1.png").write_bytes(data)
        return imagefolder.spec(folder, **options)

    return make


def seen(spec):
    return whole(spec._replace(prefetch_fn=None))[0][0].permute(1, 2, 0).numpy()


def test_16_bits_are_read_by_their_range_or_refused(spec_of):
    writers = [
        (RAMP, lambda values: encoded(values.astype("u2"))),
        (RAMP, lambda values: encoded(values.astype(">u2"), "tiff")),
        (COLOURS, deep_png),
        (COLOURS, lambda values: deep_png(np.dstack([values, np.full((16, 16), 65535)]))),
        (COLOURS, lambda values: raw_tiff(values.astype("<u2"))),
        (COLOURS, lambda values: raw_tiff(values.astype("<u2"), is_deflated=True)),
        (COLOURS, lambda values: b"P6 16 16 65535\n" + values.astype(">u2").tobytes()),
    ]
    for truth, write in writers:
        assert (seen(spec_of(write(truth * 257))) == np.atleast_3d(truth)).all()
        for bits in 8, 12:
            data = write(np.rint(truth * (2**bits - 1) / 255))
            with pytest.raises(DataError, match=rf"only {bits} of its 16 bits.*pixel_range=\(0, {2**bits - 1}\)"):
                seen(spec_of(data))
            assert (seen(spec_of(data, pixel_range=(0, 2**bits - 1))) == np.atleast_3d(truth)).all()


def test_16_bits_of_colour_that_cannot_be_read_whole_are_refused(spec_of):
    shallow = bytearray(encoded(COLOURS.astype(np.uint8), "jpeg2000", no_jp2=True))
    assert (seen(spec_of(bytes(shallow))) == COLOURS).all()
    # The header alone now says that each of the three bands has 16 bits.
    shallow[42:49:3] = [15] * 3
    for data in bytes(shallow), deep_png(COLOURS[..., :2]):
        with pytest.raises(DataError, match="cannot be read whole"):
            seen(spec_of(data))


def test_bands_beyond_the_colours_are_refused(spec_of):
    four = np.dstack([COLOURS, RAMP]).astype(np.uint8)
    sparse = np.dstack([COLOURS, 255 * (RAMP > 9)]).astype(np.uint8)
    for data, message in [
        (raw_tiff(four, (0,)), "4 bands, of which only 3"),
        (raw_tiff(np.dstack([four, four[..., :1]]), (0, 0)), "5 bands, of which only 3"),
        (raw_tiff(sparse), "may be a measurement"),
        (encoded(four), "may be a measurement"),
    ]:
        with pytest.raises(DataError, match=f"{message}.*alpha='drop'"):
            seen(spec_of(data))
        assert (seen(spec_of(data, alpha="drop")) == COLOURS).all()
    with pytest.raises(DataError, match="whose bands or depth Pillow cannot read"):
        seen(spec_of(raw_tiff(COLOURS.astype("<f4"))))


def test_a_drawing_in_alpha_is_kept(spec_of):
    strokes = (255 * (RAMP % 3 == 0)).astype(np.uint8)
    black, white = (np.dstack([np.full((16, 16, 3), ink, np.uint8), strokes]) for ink in (0, 255))
    indexed = Image.fromarray(strokes // 255).convert("P")
    indexed.putpalette(bytes(6))
    for data in encoded(black), encoded(black[..., 2:], "tiff"), encoded(indexed, transparency=0):
        assert (seen(spec_of(data)) == 255 - strokes[..., None]).all()
    soft = np.dstack([0 * COLOURS, RAMP]).astype(np.uint8)
    assert (seen(spec_of(encoded(soft))) == 255 - RAMP[..., None]).all()
    with pytest.raises(DataError, match="would vanish.*alpha='black'"):
        seen(spec_of(encoded(white)))
    assert (seen(spec_of(encoded(white), alpha="black")) == strokes[..., None]).all()


def test_several_pages_are_refused_but_previews_are_not(spec_of):
    first, second = (Image.new("L", (16, 16), value) for value in (10, 120))
    for kind in "tiff", "gif", "png":
        data = encoded(first, kind, save_all=True, append_images=[second])
        with pytest.raises(DataError, match="several pages or frames.*frame=0"):
            seen(spec_of(data))
        assert [seen(spec_of(data, frame=frame)).mean() for frame in (0, 1)] == [10, 120]
    for kind in "tiff", "mpo":
        data = encoded(first, kind, save_all=True, append_images=[second.reduce(2), second.reduce(4)])
        assert (seen(spec_of(data)) == 10).all()


def test_mean_and_std_may_be_in_bytes(spec_of):
    data, mean, std = encoded(COLOURS.astype(np.uint8)), (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
    for options in {"mean": mean, "std": std}, {"mean": mean, "std": [1]}, {"mean": [0], "std": [255]}:
        images, _ = whole(spec_of(data, **options))
        assert np.allclose(images[0].permute(1, 2, 0), (COLOURS - options["mean"]) / options["std"], atol=1e-4)
    for options in {"mean": mean}, {"std": std}, {"mean": [900], "std": [300]}:
        with pytest.raises(DataError, match="units are in doubt"):
            spec_of(data, **options)


def test_what_a_transform_returns_comes_with_its_channels_first(spec_of):
    data, truth = encoded(COLOURS.astype(np.uint8)), COLOURS.transpose(2, 0, 1)
    normalised = whole(spec_of(data))[0]
    for transform in (
        np.array,
        lambda picture: np.array(picture).transpose(2, 0, 1),
        lambda picture: torch.from_numpy(np.array(picture)),
        lambda picture: picture.quantize(256),
    ):
        assert torch.allclose(whole(spec_of(data, transform=transform))[0], normalised, atol=0.2)
    for axes in (0, 1, 2), (2, 0, 1):
        spec = spec_of(data, transform=lambda picture, axes=axes: np.array(picture, "f4")[::2, 1:].transpose(axes))
        assert (whole(spec)[0][0].numpy() == truth[:, ::2, 1:]).all()
    views, _ = whole(spec_of(data, transform=lambda picture: (picture, picture.crop((0, 0, 4, 5)))))
    assert torch.equal(views[0], normalised)
    assert torch.equal(views[1], normalised[..., :5, :4])


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda picture: {"image": picture}, {}, "transform returned a value of type dict with the keys image"),
        (lambda picture: None, {}, "transform returned None"),
        (lambda picture: np.zeros((3, 5, 3)), {}, "transform returned an array.*first or last"),
        (lambda picture: picture.convert("L"), {}, "each of the 1 channels.*transform"),
        (lambda picture: 1 / 0, {}, "transform raised ZeroDivisionError"),
        (transforms.ToTensor(), {"mean": [0.5]}, "mean and std do nothing, since the transform"),
    ],
)
def test_a_transforms_fault_is_not_the_rows(spec_of, transform, options, message):
    spec = spec_of(encoded(COLOURS.astype(np.uint8)), transform=transform, **options)
    with pytest.raises(DataError, match=message) as caught:
        list(Loader(spec, 1, max_bad_rows=5))
    assert "could not be read" not in str(caught.value)


@pytest.mark.parametrize("options", [{"crop_size": 4}, {"transform": transforms.Resize(4)}])
def test_a_fourth_band_of_an_array_is_no_alpha(tmp_path, options):
    colours = np.array([[40, 90, 130, 0], [40, 90, 130, 3]], np.uint8)
    path = write_h5(tmp_path / "a.h5", images=np.tile(colours[:, None, None], (1, 9, 9, 1)), labels=[0, 1])
    images, _ = whole(hdf5_images.spec(path, **options)._replace(prefetch_fn=None))
    assert (images.numpy() == colours[..., None, None]).all()


@pytest.mark.parametrize(("side", "resized"), [(4, 16), (14, 14), (15, 15), (40, 16)])
def test_a_centre_crop_of_arrays_has_the_scale_of_training(tmp_path, side, resized):
    stored = pixels(1, side, side, 3)
    path = write_h5(tmp_path / "a.h5", images=stored, labels=[0])
    expected = transforms.CenterCrop(14)(transforms.Resize(resized)(Image.fromarray(stored[0])))
    assert (seen(hdf5_images.spec(path, crop_size=14, train=False)) == np.array(expected)).all()


def test_pictures_that_are_not_cropped_keep_their_values(tmp_path):
    deep = {"flow.png": deep_png(COLOURS * 3), "depth.tif": encoded((RAMP * 3).astype(">u2"), "tiff")}
    batch = whole(webdataset.spec(write_tars(tmp_path, [deep], 1)))
    assert batch["flow.png"].tolist() == [(COLOURS * 3).transpose(2, 0, 1).tolist()]
    assert batch["depth.tif"].tolist() == [[(RAMP * 3).tolist()]]


# Masks. Each is drawn from its photograph's red, so that the two can be held against each other after any crop.

IDS = np.kron(np.array([[0, 20, 7], [7, 0, 20], [20, 7, 0]]), np.ones((20, 30))).astype(np.uint8)
PHOTO = Image.fromarray(np.dstack([IDS * 10, IDS * 0, IDS * 0]))
PLAIN = {"crop_size": 32, "mean": [0], "std": [1 / 255]}
MASKS = {
    "palette": ("png", Image.fromarray(IDS).convert("P")),
    "grey": ("png", Image.fromarray(IDS)),
    "deep": ("png", Image.fromarray(IDS.astype("u2"))),
    "colour": ("png", Image.fromarray(IDS).convert("RGB")),
    "array": ("ndarray", IDS.astype(np.int64)),
    "planes": ("ndarray", np.stack([IDS, IDS])),
}


def assert_aligned(photos, masks):
    masks = masks.reshape(len(masks), -1, 32, 32)[:, 0].numpy()
    assert set(np.unique(masks)) == {0, 7, 20}
    assert (np.abs(photos[:, 0].numpy() - 10.0 * masks) < 1).mean() > 0.75


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_gets_its_photographs_crop_and_keeps_its_values(tmp_path, kind):
    encoding, mask = MASKS[kind]
    for name in "mask", "y":
        write_mds(tmp_path / name, {"x": "png", name: encoding}, [{"x": PHOTO, name: mask}] * 8)
    for options in {}, {"train": False}, {"image_cols": "x"}:
        batch = whole(mds.spec(tmp_path / "mask", **PLAIN, **options))
        assert_aligned(batch["x"], batch["mask"])
    assert_aligned(*whole(mds.spec(tmp_path / "y", mask_cols="y", transform=lambda row: (row["x"], row["y"]), **PLAIN)))
    if kind != "colour":
        with pytest.raises(DataError, match=r"'y' may be a mask.*mask_cols=\['y'\]"):
            whole(mds.spec(tmp_path / "y", **PLAIN))


def test_masks_in_tars_and_masks_that_do_not_fit(tmp_path):
    write_tars(tmp_path / "a", [{"png": PHOTO, "seg.png": MASKS["grey"][1], "mask.npy": IDS, "cls": 1}] * 8, 8)
    spec = webdataset.spec(tmp_path / "a", **PLAIN)
    for name in "seg.png", "mask.npy":
        assert_aligned(whole(spec)["png"], whole(spec)[name])
    assert spec.dataset.fingerprint()["masks"] == ["seg.png"]
    assert whole(webdataset.spec(tmp_path / "a", label_col="cls", **PLAIN))[0].shape == (8, 3, 32, 32)
    with pytest.raises(DataError, match="reaches beyond the mask"):
        whole(webdataset.spec(tmp_path / "a", train=False, resize_size=20, **PLAIN))
    write_tars(tmp_path / "b", [{"png": PHOTO, "seg.png": MASKS["grey"][1].reduce(2)}], 1)
    with pytest.raises(DataError, match=r"mask 'seg.png' is \(30, 45\)"):
        whole(webdataset.spec(tmp_path / "b", **PLAIN))


def test_a_palette_is_read_as_it_is_said_to_be_meant(tmp_path):
    picture = PHOTO.quantize(3)
    write_mds(tmp_path, {"x": "png", "bare": "pil"}, [{"x": picture, "bare": picture}])
    with pytest.raises(DataError, match="its indices or for its colours"):
        whole(mds.spec(tmp_path, columns="x"))
    assert np.array_equal(whole(mds.spec(tmp_path, columns="x", mask_cols="x"))["x"][0, 0], picture)
    assert np.array_equal(whole(mds.spec(tmp_path, columns="x", mask_cols=[]))["x"][0].permute(1, 2, 0), PHOTO)
    with pytest.raises(DataError, match="without its colours"):
        whole(mds.spec(tmp_path, columns="bare", crop_size=4))


def test_a_mask_is_cropped_as_a_tensor_and_refused_in_a_form_that_cannot_be(tmp_path):
    write_tars(tmp_path / "a", [{"png": PHOTO, "mask.pth": torch.from_numpy(IDS)}] * 8, 8)
    batch = whole(webdataset.spec(tmp_path / "a", allow_pickle=True, **PLAIN))
    assert_aligned(batch["png"], batch["mask.pth"])
    for name, mask in {"mask.json": IDS.tolist(), "extra.npz": {"mask": IDS}, "mask.npy": IDS[::2, ::2]}.items():
        with pytest.raises(DataError, match=f"'{name}' may be a mask"):
            whole(webdataset.spec(write_tars(tmp_path / name, [{"png": PHOTO, name: mask}], 1), **PLAIN))


def test_pictures_of_two_depths_are_not_stacked(tmp_path):
    write_tars(tmp_path, [{"png": Image.fromarray(RAMP.astype(kind))} for kind in ("u1", "u2")], 2)
    with pytest.raises(DataError, match="differ in the type of 'png'"):
        whole(webdataset.spec(tmp_path))


@pytest.mark.parametrize(
    ("values", "tags", "cause"),
    [
        (RAMP.astype("u2") * 257, {262: 0}, "0 for white"),
        (RAMP.astype("i1"), {339: (2,)}, "signed bytes"),
        (RAMP.astype("u4") * 16843009, {339: (1,)}, "unsigned 32"),
        (RAMP.astype("u1"), {270: "ImageJ=1.11a\nimages=5\n"}, "several pages"),
    ],
)
def test_a_grey_tiff_that_pillow_would_misread_is_refused(spec_of, values, tags, cause):
    data = raw_tiff(values[..., None], tags={262: 1, **tags})
    with pytest.raises(DataError, match=cause):
        seen(spec_of(data, pixel_range=(0, 2**32 - 1)))


@pytest.mark.parametrize("size", [(2, 900), (900, 2)])
def test_a_thin_picture_is_cropped_without_enlarging_all_of_it(tmp_path, monkeypatch, size):
    (tmp_path / "a").mkdir()
    (picture := Image.fromarray(pixels(*size, 3))).save(tmp_path / "a/0.png")
    expected = transforms.Compose([transforms.Resize(128), transforms.CenterCrop(100), transforms.PILToTensor()])(
        picture
    )
    resize, areas = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, to, *more: areas.append(np.prod(to)) or resize(self, to, *more)
    )
    spec = imagefolder.spec(tmp_path, train=False, resize_size=128, crop_size=100)
    [found], _ = whole(spec._replace(prefetch_fn=None))
    assert max(areas) == 100 * 100
    assert (found.int() - expected).abs().max() <= 1
