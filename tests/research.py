"""Data for the recipes of forecasts, labelled pictures and speech. Each function gives variables and overrides."""

import json

import numpy as np
import soundfile
from cases import write_lines
from chatting import tiny_tokenizer
from PIL import Image, ImageDraw
from shipped import TINY_WHISPER

WORDS = {"red": 300, "green": 900, "blue": 2000}


def forecast(folder):
    """Two shops' hourly sales, with a daily rhythm and a day that is missing."""
    random, lines = np.random.default_rng(0), ["date,shop,sold"]
    for hour in (hour for hour in range(600) if hour // 24 != 9):
        for shop, level in ("north", 5), ("south", 9):
            sold = level + 3 * np.sin(hour * np.pi / 12) + random.normal(0, 0.3)
            lines.append(f"{np.datetime64('2024-01-01T00:00') + 60 * hour},{shop},{sold:.2f}")
    variables = {"columns": ["sold"], "time": "date", "groups": "shop", "past": 24, "future": 6}
    return {"path": write_lines(folder / "sales.csv", lines), **variables}, []


def image_labels(folder):
    random, lines = np.random.default_rng(0), ["image,label"]
    for number in range(160):
        picture = Image.fromarray(random.integers(0, 60, (40, 40, 3), np.uint8))
        colours = [colour for colour in WORDS if random.random() < 0.5]
        for x, colour in zip(random.permutation([8, 16, 24]), colours):
            ImageDraw.Draw(picture).rectangle([x, 0, x + 7, 39], colour)
        picture.save(folder / f"{number}.jpg")
        lines.append(f"{number}.jpg,{'|'.join(colours)}")
    variables = {"path": write_lines(folder / "tags.csv", lines), "label_separator": "'|'", "crop_size": 32}
    return variables, ["model.model_name=test_resnet", "model.pretrained=false", "optimizer.lr=0.01"]


def speech(folder):
    """A tone stands for each word."""
    random, lines = np.random.default_rng(0), ["audio,text"]
    for number in range(100):
        word = random.choice(list(WORDS))
        wave = np.sin(np.arange(random.integers(8000, 20000)) * WORDS[word] * 2 * np.pi / 22050)
        soundfile.write(folder / f"{number}.flac", wave / 3 + random.normal(0, 0.01, len(wave)), 22050)
        lines.append(f"{number}.flac,{word}")
    tiny_tokenizer().save_pretrained(folder / "tokenizer")
    model = {"name": "hf_whisper", "pretrained_model_name_or_path": "whisper", "pretrained": False}
    model["config_overrides"] = TINY_WHISPER
    overrides = [f"model={json.dumps(model)}", "optimizer.lr=0.01", "max_duration=6ep"]
    overrides += [f"{loader}.dataset.tokenizer=tokenizer" for loader in ("train_loader", "eval_loader")]
    return {"path": write_lines(folder / "clips.csv", lines)}, overrides
