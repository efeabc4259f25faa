"""CIFAR-10's crop, flip and normalising, and a folder of JPEGs the size of ImageNet's."""

import pickle

from harness import contender, passes, torch_loader, workers

CIFAR, JPEGS = "CIFAR-10, augmented, batch 256", "JPEG folder, random resized crop, batch 64"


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

    return our_batches(imagefolder, folder, 64, quick_resize=quick_resize)


@contender(JPEGS, "loaderspec, without that option")
def our_folder_by_pillow(folder):
    return our_folder(folder, quick_resize=False)


@contender(JPEGS, "torchvision ImageFolder", settings=workers(0, 2, 3))
def torchvision_folder(folder, workers):
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.RandomResizedCrop(224), *finishing()])
    return passes(torch_loader(datasets.ImageFolder(folder / "train", transform), 64, workers), 64)


@contender(JPEGS, "DALI on the CPU", "dali", [{"threads": 2}, {"threads": 3}])
def dali_folder(folder, threads):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=64, num_threads=threads, device_id=None)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(folder / "train"), random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB, random_area=[0.08, 1])
        images = fn.resize(crops, size=[224, 224])
        normalising = {"mean": [128] * 3, "std": [64] * 3, "dtype": types.FLOAT, "output_layout": "CHW"}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **normalising), labels

    built = pipeline()
    return lambda: (len(built.run()[0].as_array()) for _ in range(32))
