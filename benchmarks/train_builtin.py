"""Trains and exports `builtin:tiny`, on y-up meshes and the procedural families. Needs the `distill` extra.

python benchmarks/train_builtin.py CC0_OBJECTS DIRECTORY [--config.FIELD=VALUE ...]

The result is DIRECTORY/tiny.safetensors. A repeated call continues from the stages that have finished.
"""

import argparse
import dataclasses
import pathlib

from meshmae_jax import cli
from meshmae_jax.config_loading import load_config
from meshmae_jax.experiment import run
from meshmae_jax.inference.loading import make_exported_model
from meshmae_preprocess import cli as preprocess_cli
from meshmae_preprocess.procedural.families import write_families

MESHES_PER_FAMILY = 50
INFERENCE_VARIANTS = 4  # one for each choice of the principal axes' signs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("meshes", type=pathlib.Path)
    parser.add_argument("directory", type=pathlib.Path)
    parser.add_argument("--variants", default="8", help="of each training mesh")
    args, config_flags = parser.parse_known_args()

    directory = args.directory
    write_families(directory / "procedural", MESHES_PER_FAMILY)
    sources = {directory / "mesh_dataset": args.meshes, directory / "procedural_dataset": directory / "procedural"}
    for dataset, meshes in sources.items():
        try:
            preprocess_cli.main(["patches", str(meshes), str(dataset), "--variants", args.variants, "--no-features"])
        except SystemExit as exit_request:
            if exit_request.code != 1:  # 1 means that some meshes failed, and the others are in the dataset
                raise
    datasets, teacher = ",".join(map(str, sources)), directory / "teacher.npz"
    if not teacher.exists():
        cli.main(["distill-targets", datasets, str(teacher), "--up", "y"])
    flags = [f"--config.data.dir={datasets}", f"--config.loss.teacher={teacher}", *config_flags]
    run(load_config("pretrain_builtin:tiny", flags), directory / "run")

    model = make_exported_model(directory / "run")
    settings = dataclasses.replace(model.spec.preprocessing, variants=INFERENCE_VARIANTS)
    # The losses pool by the mean, but the maximum separates other shapes better, and fine-tuning inherits it.
    architecture = dataclasses.replace(model.spec.model, pooling="max")
    model = model._replace(spec=dataclasses.replace(model.spec, model=architecture, preprocessing=settings))
    (directory / "tiny.safetensors").write_bytes(model.encode())


if __name__ == "__main__":
    main()
