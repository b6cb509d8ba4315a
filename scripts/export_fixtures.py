"""Exports tiny seeded models with the tools that users have, for tests/network/test_exporters.py.

Vesper does not depend on these tools, so run this in a separate environment:

    pip install torch onnxscript stable-baselines3 skl2onnx tensorflow-cpu tf2onnx
    python scripts/export_fixtures.py tests/fixtures [pytorch gates keras sklearn policies]
"""

import argparse
from pathlib import Path

import numpy as np
import onnx


def export_pytorch(directory: Path) -> None:
    import torch
    from torch import nn

    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU6())
            self.branch = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect", groups=2)
            self.pool = nn.Sequential(nn.PReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
            self.head = nn.Sequential(nn.Dropout(), nn.Linear(2, 3), nn.LogSoftmax(1))

        def forward(self, x):
            x = self.stem((x - 0.5) / 0.25)
            x = self.pool(x + self.branch(x))
            return self.head(x.view(x.size(0), -1))

    def build_dense(width):
        return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 2))

    def export_model(name, model, example, **options):
        torch.onnx.export(model.eval(), (example,), directory / f"torch_{name}.onnx", **options)

    torch.manual_seed(0)
    residual = Residual()
    images = torch.rand(2, 1, 4, 4)
    batch = torch.export.Dim("batch")
    legacy = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0]}}
    export_model("cnn_legacy", residual, images, **legacy)
    export_model("cnn_dynamo", residual, images, dynamic_shapes=[{0: batch}], external_data=False)
    export_model("side_file", build_dense(32), torch.rand(1, 3), external_data=True)
    export_model("float16", build_dense(4).half(), torch.rand(1, 3).half(), dynamo=False)
    export_model("float64", build_dense(4).double(), torch.rand(1, 3).double(), dynamo=False)


def export_gates(directory: Path) -> None:
    import torch
    from torch import nn

    def build_block(width):
        return nn.Sequential(nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, width))

    class Skipping(nn.Module):
        """One gate in each of the ways that it is commonly written."""

        def __init__(self) -> None:
            super().__init__()
            self.gates = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))
            self.blocks = nn.ModuleList(build_block(2) for _ in range(3))

        def forward(self, x):
            x = torch.where(self.gates[0](x) > 0, x + self.blocks[0](x), x)
            mask = (torch.sigmoid(self.gates[1](x)) >= 0.5).float()
            x = mask * self.blocks[1](x) + (1 - mask) * x
            return x + self.blocks[2](x).masked_fill(self.gates[2](x) < 0, 0)

    class Exits(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stages = nn.ModuleList(build_block(2) for _ in range(3))
            self.heads = nn.ModuleList(nn.Linear(2, 3) for _ in range(3))

    class ScriptedExits(Exits):
        def forward(self, x):
            x = self.stages[0](x)
            first = self.heads[0](x).softmax(1)
            if first.max() > 0.6:
                return first
            x = self.stages[1](x)
            second = self.heads[1](x)
            top = second.topk(2).values
            if (top[:, 0] - top[:, 1] > 0.5).all():
                return second.softmax(1)
            return self.heads[2](self.stages[2](x)).softmax(1)

    class CondExits(Exits):
        def forward(self, x):
            def run_second_stage(x, _):
                x = self.stages[1](x)
                second = self.heads[1](x)
                top = second.topk(2).values
                return torch.cond(
                    (top[:, 0] - top[:, 1] > 0.5).all(), exit_early, run_last_stage, (x, second)
                )

            def run_last_stage(x, _):
                return self.heads[2](self.stages[2](x)).softmax(1)

            def exit_early(_, logits):
                return logits.softmax(1)

            x = self.stages[0](x)
            first = self.heads[0](x)
            return torch.cond(
                first.softmax(1).max() > 0.6, exit_early, run_second_stage, (x, first)
            )

    class Halting(nn.Module):
        """SACT: a position is updated until its halting scores add up to 1."""

        def __init__(self) -> None:
            super().__init__()
            self.units = nn.ModuleList(nn.Conv2d(1, 1, 3, padding=1) for _ in range(3))
            self.halts = nn.ModuleList(nn.Conv2d(1, 1, 1) for _ in range(3))

        def forward(self, x):
            total = torch.zeros_like(x)
            output = torch.zeros_like(x)
            active = torch.ones_like(x, dtype=torch.bool)
            for unit, halt in zip(self.units, self.halts, strict=True):
                x = torch.where(active, x + unit(x).relu(), x)
                score = torch.sigmoid(halt(x)) * active
                total = total + score
                output = output + score * x
                active = active & (total < 0.99)
            return output

    def export_model(name, model, example, **options):
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        model = torch.jit.script(model) if isinstance(model, ScriptedExits) else model
        torch.onnx.export(model.eval(), (example,), directory / f"gated_{name}.onnx", **options)

    for name, options in ("legacy", {"dynamo": False}), ("dynamo", {"external_data": False}):
        torch.manual_seed(0)
        exits = ScriptedExits() if name == "legacy" else CondExits()
        export_model(f"exits_{name}", exits, torch.rand(1, 2), **options)
        export_model(f"skipping_{name}", Skipping(), torch.rand(1, 2), **options)
        export_model(f"halting_{name}", Halting(), torch.rand(1, 1, 1, 2), **options)


def export_keras(directory: Path) -> None:
    import tensorflow as tf
    import tf2onnx

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((5, 5, 2)),
            layers.Rescaling(2.0, -1.0),
            layers.Conv2D(2, 2, strides=2, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(2, padding="same"),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    signature = [tf.TensorSpec((None, 5, 5, 2), tf.float32, name="image")]
    path = str(directory / "keras_cnn.onnx")
    tf2onnx.convert.from_function(tf.function(model), signature, output_path=path)


def export_sklearn(directory: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler, StandardScaler

    x = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    small = {"hidden_layer_sizes": [4], "random_state": 0, "solver": "lbfgs", "alpha": 1.0}
    binary = (x[:, 0] > x[:, 1]).astype(int)
    three = 10 * x.argmax(axis=1) + 10
    names = np.array(["up", "down", "left"])[x.argmax(axis=1)]
    cases = {
        "binary": (MLPClassifier(**small), binary, {"zipmap": False}),
        "binary_zipmap": (MLPClassifier(**small), binary, None),
        "classes": (MLPClassifier(**small), three, {"zipmap": False}),
        "classes_zipmap": (make_pipeline(StandardScaler(), MLPClassifier(**small)), three, None),
        "text_labels": (MLPClassifier(**small), names, None),
        "regressor": (make_pipeline(MinMaxScaler(), MLPRegressor(**small)), abs(x[:, 0]), None),
    }
    for name, (model, y, options) in cases.items():
        exported = to_onnx(model.fit(x, y), x[:1], name=name, options=options)
        onnx.save(exported, directory / f"sklearn_{name}.onnx")


def export_policies(directory: Path) -> None:
    """Wrapped as the export guide of Stable-Baselines3 does."""
    import gymnasium as gym
    import torch
    from stable_baselines3 import DQN, PPO, SAC

    class Deterministic(torch.nn.Module):
        def __init__(self, policy) -> None:
            super().__init__()
            self.policy = policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    def export_model(name, policy, observation, **options):
        path = directory / f"sb3_{name}.onnx"
        torch.onnx.export(Deterministic(policy).eval(), (observation,), path, kwargs={}, **options)

    def build_policy(algorithm, environment, kind="MlpPolicy"):
        return algorithm(kind, environment, policy_kwargs={"net_arch": [4]}, seed=0).policy

    legacy = {"dynamo": False, "opset_version": 17}
    dynamo = {"external_data": False}
    cart = torch.rand(1, 4)
    pendulum = torch.rand(1, 3)
    discrete = build_policy(PPO, "CartPole-v1")
    continuous = build_policy(PPO, "Pendulum-v1")
    torch.distributions.Distribution.set_default_validate_args(False)
    export_model("ppo_discrete", discrete, cart, **legacy)
    export_model("ppo_discrete_dynamo", discrete, cart, **dynamo)
    export_model("ppo_continuous", continuous, pendulum, **legacy)
    export_model("ppo_continuous_dynamo", continuous, pendulum, **dynamo)
    export_model("sac", build_policy(SAC, "Pendulum-v1").actor, pendulum, **legacy)
    export_model("dqn", build_policy(DQN, "CartPole-v1"), cart, **legacy)

    parts = {"position": gym.spaces.Box(-1, 1, (2,)), "speed": gym.spaces.Box(-1, 1, (1,))}
    split = gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"),
        lambda o: {"position": o[:2], "speed": o[2:]},
        gym.spaces.Dict(parts),
    )
    observation = {"position": torch.rand(1, 2), "speed": torch.rand(1, 1)}
    policy = build_policy(PPO, split, "MultiInputPolicy")
    export_model("dict", policy, observation, input_names=list(parts), **legacy)


def strip_metadata(path: Path) -> None:
    """Exporters record stack traces, with the paths of the machine that they ran on."""
    model = onnx.load(path, load_external_data=False)
    graphs = [model.graph]
    parts = [model]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        parts += graph, *graph.node, *graph.input, *graph.output, *graph.value_info
        parts += graph.initializer
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    path.write_bytes(model.SerializeToString())


def main() -> None:
    exporters = {
        "pytorch": export_pytorch,
        "gates": export_gates,
        "keras": export_keras,
        "sklearn": export_sklearn,
        "policies": export_policies,
    }
    parser = argparse.ArgumentParser(description="Export the tests' models.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("tools", nargs="*", help=f"by default all: {', '.join(exporters)}")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for tool in arguments.tools or exporters:
        exporters[tool](arguments.output_directory)
    for path in arguments.output_directory.glob("*.onnx"):
        strip_metadata(path)


if __name__ == "__main__":
    main()
