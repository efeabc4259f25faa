"""CIFAR-10's crop, flip and normalising, and a folder of JPEGs the size of ImageNet's."""

import pickle
import shutil

from harness import contender, passes, table, torch_loader, workers

CIFAR, JPEGS = "CIFAR-10, augmented, batch 256", "JPEG folder, random resized crop, batch 64"

LARGE = "JPEGs of 12 megapixels, random resized crop, batch 8"


def write_cifar(folder):
    import numpy as np

    random = np.random.default_rng(0)
    (folder / "cifar-10-batches-py").mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        batch = {"data": random.integers(0, 256, (10_000, 3072), np.uint8), "labels": [1] * 10_000}
        (folder / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(batch))


def prepare(folder):
    write_cifar(folder)
    write_jpegs(folder)
    write_photographs(folder / "large")


def write_photographs(folder):
    """Tiles matplotlib's sample photograph, of Grace Hopper (US Navy, public domain), to the size of a phone's."""
    import numpy as np
    from matplotlib import cbook
    from PIL import Image

    tile = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((1000, 1000)))
    grain = np.random.default_rng(0).integers(-8, 9, (3000, 4000, 1))
    picture = Image.fromarray((np.tile(tile, (3, 4, 1)) + grain).clip(0, 255).astype(np.uint8))
    (folder / "train/0").mkdir(parents=True)
    picture.save(folder / "train/0/0.jpg", quality=90)
    for index in range(1, 64):
        shutil.copy(folder / "train/0/0.jpg", folder / f"train/0/{index}.jpg")


def write_jpegs(folder):
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for index in range(2048):
        # Smooth shapes with some grain compress about as a photograph does.
        if index < 32:
            shapes = Image.fromarray(random.integers(20, 236, (24, 32, 3), np.uint8)).resize((500, 375))
            picture = Image.fromarray(
                (np.asarray(shapes) + random.integers(-12, 13, (375, 500, 1))).clip(0, 255).astype(np.uint8)
            )
        (folder / f"train/{index % 8}").mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"train/{index % 8}/{index}.jpg", quality=90)


def our_batches(module, folder, size, **options):
    from loaderspec import Loader

    return passes(Loader(module.spec(folder, **options), size), size)


def finishing():
    from torchvision import transforms

    return [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]


def torchvision_cifar(folder):
    from torchvision import datasets, transforms

    class Generated(datasets.CIFAR10):
        """Without the published checksums."""

        def _check_integrity(self):
            return True

        def _load_meta(self):
            pass

    return Generated(folder, transform=transforms.Compose([transforms.RandomCrop(32, padding=4), *finishing()]))


@contender(CIFAR, "loaderspec")
def ours(folder):
    from loaderspec.datasets import cifar10

    return our_batches(cifar10, folder, 256)


@contender(CIFAR, "torchvision per image", settings=workers(0, 2, 3))
def torchvision_images(folder, workers):
    return passes(torch_loader(torchvision_cifar(folder), 256, workers), 256)


@contender(JPEGS, "loaderspec", settings=[{"quick_resize": True}])
def our_folder(folder, quick_resize):
    from loaderspec.datasets import imagefolder

    return our_batches(imagefolder, folder / "train", 64, quick_resize=quick_resize)


@contender(JPEGS, "loaderspec, without that option")
def our_folder_by_pillow(folder):
    return our_folder(folder, quick_resize=False)


@contender(JPEGS, "torchvision ImageFolder", settings=workers(0, 2, 3))
def torchvision_folder(folder, workers, batch=64):
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.RandomResizedCrop(224), *finishing()])
    return passes(torch_loader(datasets.ImageFolder(folder / "train", transform), batch, workers), batch)


@contender(JPEGS, "DALI on the CPU", "dali", [{"threads": 2}, {"threads": 3}])
def dali_folder(folder, threads, batch=64):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch, num_threads=threads, device_id=None)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(folder / "train"), random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB, random_area=[0.08, 1])
        images = fn.resize(crops, size=[224, 224])
        normalising = {"mean": [128] * 3, "std": [64] * 3, "dtype": types.FLOAT, "output_layout": "CHW"}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **normalising), labels

    built = pipeline()
    return lambda: (len(built.run()[0].as_array()) for _ in range(32))


@contender(JPEGS, "SPDL", "spdl", [{"threads": 2}, {"threads": 3}])
def spdl_folder(folder, threads, batch=64):
    import random

    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder

    paths = sorted(map(str, folder.glob("train/*/*.jpg")))

    def load(path):
        area, aspect = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        sides = f"w='min(iw,sqrt(iw*ih*{area * aspect}))':h='min(ih,sqrt(iw*ih*{area / aspect}))'"
        crop = f"crop={sides}:x='(iw-ow)*{random.random()}':y='(ih-oh)*{random.random()}'"
        steps = [crop, "scale=224:224:flags=bilinear", *["hflip"] * random.randrange(2), "format=rgb24"]
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=",".join(steps))

    def finish(frames):
        pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return len(pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(128).div_(64))

    def one_pass():
        builder = PipelineBuilder().add_source(random.sample(paths, len(paths))).pipe(load, concurrency=threads)
        pipeline = builder.aggregate(batch).pipe(finish).add_sink(2).build(num_threads=threads + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return one_pass


@contender(LARGE, "loaderspec", settings=[{"quick_resize": True}])
def our_large(folder, quick_resize):
    from loaderspec.datasets import imagefolder

    return our_batches(imagefolder, folder / "large", 8, quick_resize=quick_resize)


@contender(LARGE, "loaderspec, decoding all of each", settings=[{"quick_resize": True}])
def our_large_unreduced(folder, quick_resize):
    from loaderspec._pictures import augment

    augment._LEAST_REDUCED_SIDE = 10**6
    return our_large(folder, quick_resize)


@contender(LARGE, "torchvision ImageFolder", settings=workers(0, 2, 3))
def torchvision_large(folder, workers):
    from PIL import Image

    # Pillow then reuses its memory, which for such pictures is several times as fast.
    Image.core.set_blocks_max(16)
    return torchvision_folder(folder / "large", workers, batch=8)


@contender(LARGE, "DALI on the CPU", "dali", [{"threads": 2}, {"threads": 3}])
def dali_large(folder, threads):
    return dali_folder(folder / "large", threads, batch=8)


@contender(LARGE, "SPDL", "spdl", [{"threads": 2}, {"threads": 3}])
def spdl_large(folder, threads):
    return spdl_folder(folder / "large", threads, batch=8)


@table("How far `quick_resize` moves pixels")
def moved_pixels(folder):
    import numpy as np

    from loaderspec import Loader
    from loaderspec.datasets import imagefolder

    def crops(path, quick_resize):
        spec = imagefolder.spec(path, quick_resize=quick_resize)._replace(prefetch_fn=None)
        return Loader(spec, 64).peek()[0].numpy().astype(int)

    moved = {
        name: np.abs(crops(path, True) - crops(path, False))
        for name, path in [("500 × 375", folder / "train"), ("4000 × 3000", folder / "large")]
    }
    return [
        {
            "JPEGs": name,
            "Grey levels of 255: mean": round(levels.mean(), 2),
            "99th percentile": int(np.percentile(levels, 99)),
            "Most": int(levels.max()),
        }
        for name, levels in moved.items()
    ]
