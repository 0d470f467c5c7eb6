import platform
import zlib
from pathlib import Path

from setuptools import Extension, find_packages, setup


def kernels() -> list[Extension]:
    """Optional: with no C compiler, or on another kind of machine, training uses torch's kernels."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return []
    files = sorted(Path("ding_ext/training/speed/c").glob("*.[ch]"))
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
    options = "-O3 -g0 -fno-wrapv -ffp-contract=off -falign-loops=64 -fopenmp -mfma"
    return [
        Extension(
            f"ding_ext.training.speed.c.{name}",
            [str(file) for file in files if file.suffix == ".c"],
            depends=[str(file) for file in files],
            define_macros=[("CHECKSUM", f"{checksum}u")],
            extra_compile_args=[*options.split(), f"-m{name}"],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,
        )
        for name in ("avx2", "avx512f")
    ]


setup(
    name="ding-ext",
    version="0.2.0",
    description="Offline reinforcement learning middleware for DI-engine",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["ding_ext", "ding_ext.*", "dizoo_examples", "dizoo_examples.*"]),
    package_data={
        "ding_ext": ["py.typed", "report/*.html", "report/*.css", "training/speed/c/*.[ch]"],
        "dizoo_examples": ["*.ipynb"],
    },
    ext_modules=kernels(),
    python_requires=">=3.10,<3.13",  # treevalue has no wheel for 3.13
    install_requires=[
        "di-engine==0.5.3",  # we read private attributes of this release
        "torch>=2.6,<2.13",  # before 2.6 weights_only could run code; 2.13 needs a setuptools that di-engine forbids
        "numpy>=1.24,<2",
        "DI-treetensor>=0.5",
        "treevalue>=1.5",
        "easydict>=1.9",
        "charset-normalizer>=3",
        "click>=8.1",
        "filelock>=3.12",
        "gymnasium>=1.0",
        "h5py>=3.8",
        "cloudpickle>=2",
        "jinja2>=3.1",
        "lz4>=4",
        "matplotlib>=3.7",
        "msgpack>=1",
        "pandas>=2.2",
        "pillow>=10",
        "psutil>=5.9",
        "pyarrow>=15,<26",  # 26 does not import beside numpy 1
        "pydantic>=2.5",
        "pyyaml>=6",
        "rich>=13",
        "scikit-learn>=1.3",
        "scipy>=1.10",
        "threadpoolctl>=3.1",
        "tensorboardX>=2.6",
        "wandb>=0.18",  # DI-engine imports it; unbounded, pip may pick one too old for its protobuf
    ],
    extras_require={
        "docs": ["mkdocs>=1.6,<2"],
        "excel": ["python-calamine>=0.3"],
        "gcs": ["gcsfs>=2024.6", "protobuf<6"],  # gcsfs alone would bring a protobuf too new for DI-engine's wandb
        "http": ["fsspec[http]>=2024.6"],
        "mahjong": ["riichienv>=0.4.11,<0.5"],
        "minari": ["minari>=0.5.3,<0.6"],
        "mujoco": ["gymnasium[mujoco]"],
        "onnx": ["onnx>=1.17", "onnxscript>=0.3", "onnxruntime>=1.20", "torch>=2.8"],
        "postgres": ["ding-ext[sql]", "psycopg[binary]>=3.1"],
        "ray": ["ray[data]>=2.50"],
        "s3": ["s3fs>=2024.6"],
        "serve": [
            "fastapi>=0.110",
            "fastapi-offline>=1.7.3",
            "prometheus-client>=0.20",
            "pydantic>=2.8",
            "uvicorn>=0.29",
        ],
        "sql": ["sqlalchemy>=2"],
        "video": ["av>=12"],
        "test": [
            "ding-ext[docs,excel,http,mahjong,minari,mujoco,onnx,postgres,ray,s3,serve,video]",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "odfpy",
            "openpyxl",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "tensorboard",
            "types-psutil",
            "types-PyYAML",
            "xlwt",
        ],
    },
    entry_points={"console_scripts": ["ding-ext=ding_ext.cli.main:main"]},
)
