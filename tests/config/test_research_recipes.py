"""The recipes for forecasts, labelled pictures and speech, from a killed run to predictions."""

import json
import os
import re
import signal

import numpy as np
import pytest
import soundfile
from cases import write_lines
from chatting import tiny_tokenizer
from composer import Callback
from PIL import Image, ImageDraw
from shipped import TINY_WHISPER
from support import commanded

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


class Killing(Callback):
    def batch_end(self, state, logger):
        if state.timestamp.batch == 8 and os.path.exists("doomed"):
            os.remove("doomed")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("recipe", "metric", "gain"),
    [
        (forecast, "MeanSquaredError", lambda before, after: after < before / 5),
        pytest.param(image_labels, "F1", lambda before, after: after > 0.8 > before, marks=pytest.mark.slow),
        pytest.param(speech, "LanguageCrossEntropy", lambda before, after: after < before / 2, marks=pytest.mark.slow),
    ],
    ids=["forecast", "image_labels", "speech"],
)
def test_a_recipe_is_killed_resumes_on_other_ranks_improves_and_predicts(tmp_path, recipe, metric, gain):
    variables, overrides = recipe(tmp_path)
    run = [recipe.__name__, *(f"variables.{name}={value}" for name, value in variables.items()), *overrides]
    run += ["variables.val_fraction=0.2", "bit_exact=true", "save_interval=5ba", "progress_bar=false"]
    run += [f"callbacks={{'{__name__}:Killing': {{}}}}"]
    whole_run = commanded(tmp_path, "train", *run, "run_name=whole", "eval_first=true")
    scores = list(map(float, re.findall(rf"{metric}\W+([\d.]+)", whole_run)))
    assert gain(scores[0], scores[-1]), whole_run

    (tmp_path / "doomed").touch()
    with pytest.raises(EOFError):
        commanded(tmp_path, "train", *run)
    resumed = commanded(tmp_path, "train", *run, ranks=2)
    assert re.search(r"weights hash: \w+", resumed)[0] in whole_run

    assert "steps per epoch" in commanded(tmp_path, "inspect", *run)
    scored = commanded(tmp_path, "eval", *run)
    assert float(re.findall(rf"{metric}\W+([\d.]+)", scored)[-1]) == pytest.approx(scores[-1], rel=1e-3)
    commanded(tmp_path, "predict", *run, "-o", "found.jsonl")
    first = json.loads((tmp_path / "found.jsonl").read_text().splitlines()[0])
    expected = {forecast: "prediction", image_labels: "predicted_labels", speech: "reference"}[recipe]
    assert expected in first
