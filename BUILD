load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

exports_files(["requirements_lock.txt"])

py_library(
    name = "jaxgemm",
    srcs = glob(["jaxgemm/**/*.py"]),
    data = ["jaxgemm/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
    deps = [
        "@pypi//absl_py",
        "@pypi//jax",
        "@pypi//jaxlib",
        "@pypi//numpy",
        "@pypi//scipy",
    ],
)

py_binary(
    name = "benchmark",
    srcs = glob(["tuning/*.py"]),
    main = "tuning/benchmark.py",
    deps = [
        ":jaxgemm",
        "@pypi//tabulate",
        "@pypi//tqdm",
    ],
)

py_binary(
    name = "train_moe",
    srcs = ["examples/train_moe.py"],
    deps = [
        ":jaxgemm",
        "@pypi//optax",
        "@pypi//tqdm",
    ],
)

py_binary(
    name = "expert_parallel",
    srcs = ["examples/expert_parallel.py"],
    deps = [":jaxgemm"],
)

# One target per file, such as //:test_ragged. Test files share helpers, so each sees all of them.
[
    py_test(
        name = path.removeprefix("tests/").removesuffix(".py"),
        size = "large",
        srcs = glob([
            "examples/*.py",
            "tests/*.py",
            "tuning/*.py",
        ]),
        args = [path],
        data = glob(["docs/*.md"]) + [
            "README.md",
            "pyproject.toml",
        ],
        main = "tests/bazel_main.py",
        deps = [
            ":jaxgemm",
            "@pypi//huggingface_hub",
            "@pypi//matplotlib",
            "@pypi//optax",
            "@pypi//pytest",
            "@pypi//pytest_timeout",
            "@pypi//pytest_xdist",
            "@pypi//safetensors",
            "@pypi//tabulate",
            "@pypi//tqdm",
        ],
    )
    for path in glob(["tests/test_*.py"])
]
