"""The recipes for forecasts, labelled pictures and speech, from a killed run to predictions."""

import json
import os
import re
import signal

import pytest
from composer import Callback
from research import forecast, image_labels, speech
from support import commanded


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
    if recipe is forecast:
        last = json.loads((tmp_path / "found.jsonl").read_text().splitlines()[-1])
        assert (last["date"], last["shop"], len(last["prediction"])) == ("2024-01-25 23:00:00", "south", 6)
