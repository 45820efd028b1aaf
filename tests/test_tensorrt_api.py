"""The stand-in for TensorRT, and so every call that we make, against NVIDIA's own bindings."""

import inspect
import json
import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from tests import fake_tensorrt

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the bindings are for x86-64"),
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
]

# The bindings import, and describe themselves, if these libraries merely exist.
LIBRARIES = ["nvinfer", "nvinfer_plugin", "nvonnxparser"]
SYMBOLS = [
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnxParser{name}_INTERNAL" for name in ("", "Refitter")),
    *(f"get{name}" for name in ("BuilderPluginRegistry", "NvOnnxParserVersion", "PluginRegistry")),
    "initLibNvInferPlugins",
]
DESCRIBE = """
import json, operator, sys, tensorrt_bindings as trt
print(json.dumps({name: operator.attrgetter(name)(trt).__doc__ for name in sys.argv[1:]}))
"""


def stand_ins():
    """Yield the dotted name and the value of each public member of the stand-in's classes."""
    for kind in vars(fake_tensorrt).values():
        if inspect.isclass(kind):
            for name, member in {**vars(kind), **getattr(kind, "__members__", {})}.items():
                if name == "__init__" or not name.startswith("_"):
                    yield f"{kind.__name__}.{name}", member


def overloads(name, doc):
    """Yield the (parameter, has a default) pairs of each signature in a pybind11 docstring."""
    for parameters in re.findall(rf"(?m)^(?:\d+\. )?{name}\((.*)\) ->", doc):
        parts = re.split(r"(?:^|, )(\w+): ", re.sub(r"<[^>]*>", "", parameters))[1:]
        yield [(one, " = " in rest) for one, rest in zip(parts[::2], parts[1::2], strict=True)]


@pytest.mark.parametrize("version", ["10.8.0.43", fake_tensorrt.__version__])
def test_every_name_and_parameter_is_in_the_published_bindings(version, tmp_path):
    package = f"tensorrt-cu12-bindings=={version}"
    pip = sys.executable, "-m", "pip"
    subprocess.run([*pip, "install", "--no-deps", f"--target={tmp_path}", package], check=True)
    source = "".join(f"void {name}(void) {{}}\n" for name in SYMBOLS)
    for name in LIBRARIES:
        library = tmp_path / f"lib{name}.so.{version.partition('.')[0]}"
        compiler = "cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"
        subprocess.run(compiler, input=source, text=True, check=True)

    ours = dict(stand_ins())
    where = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    command = [sys.executable, "-c", DESCRIBE, *ours]
    docs = json.loads(subprocess.check_output(command, cwd=tmp_path, env=where))
    methods = {name: one for name, one in ours.items() if inspect.isfunction(one)}
    assert {"IExecutionContext.execute_async_v3", "OnnxParser.__init__"} < set(methods)
    for name, method in methods.items():
        given = list(inspect.signature(method).parameters)
        assert any(
            [one for one, _ in real[: len(given)]] == given
            and all(optional for _, optional in real[len(given) :])
            for real in overloads(method.__name__, docs[name])
        ), (name, given, docs[name])
