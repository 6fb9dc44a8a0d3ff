"""The example recipes on MiniLM-L6 for Banking77: untrained, on labels alone, and with distillation."""

from pathlib import Path

from benchmarks.common import bertsmith, data, table

RECIPES = Path(__file__).parent.parent / "examples/recipes"
TRAINING = {
    "No training": ("--steps", 0),
    "`--distill none`": ("--steps", 150, "--distill", "none"),
    "`--distill full`": ("--steps", 150, "--distill", "full"),
}


def run(scratch: Path) -> str:
    files, rows = (data("banking77/train.csv"), "--test", data("banking77/test.csv")), []
    tuned = scratch / "tuned"
    whole = bertsmith("finetune", *files, "--out", tuned, "--epochs", 1).result["test_metrics"]["accuracy"]
    rows.append(["The teacher", f"{whole:.2%}", "", "", f"{(tuned / 'model.safetensors').stat().st_size / 1e6:.1f}"])
    for recipe in (RECIPES / "three-layers.yaml", RECIPES / "ternary.yaml"):
        results = [
            bertsmith(
                "compress", tuned, *files, "--out", scratch / "out", "--overwrite", "--recipe", recipe, *flags
            ).result
            for flags in TRAINING.values()
        ]
        scores = (f"{each['after']['test_metrics']['accuracy']:.2%}" for each in results)
        rows.append([f"`{recipe.name}`", *scores, f"{results[-1]['compressed']['weights_bytes'] / 1e6:.1f}"])
    return table(["Test accuracy", *TRAINING, "model.safetensors, MB"], rows)
