"""Finds a model's quantized weights, and replaces their codes with their values."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tensorcheck.core import words
from tensorcheck.core.errors import ReadError, UsageError, cause_of
from tensorcheck.core.findings import Fate, Item
from tensorcheck.core.tensor import NOT_UNDERSTOOD, Tensor, TensorFile
from tensorcheck.files.encodings.building_blocks import (
    Incomplete,
    NotUnderstood,
    QuantizedWeight,
    is_wide_float,
    require,
)
from tensorcheck.files.encodings.layouts import LAYOUTS, LINEAR_LAYER_LAYOUTS
from tensorcheck.files.encodings.model import UNKNOWN_SCHEME, Model
from tensorcheck.files.encodings.parts import CODES, find_lost_parts, module_name_ends, module_of
from tensorcheck.files.formats.common import rules
from tensorcheck.files.formats.common.views import Transposed

_SCALES_BESIDE_CODES = ("scale", "scales", "weight_scales", "codebooks", "SCB")
_PART_NAME = re.compile(r"scale|zero|absmax|quant_|g_idx|codebook|_shape$|SCB$|weight_format|\.biases$")
_NOT_IN_SUBMODULE = re.compile(r"[^.]*$|weight\.|\.")  # Matches what follows a module's prefix.
_SCALE_NAME = re.compile(r"scale(s|_inv|_2|_input|_weight)?$|absmax$|\.SCB$")
_KV_CACHE_SCALE = re.compile(r"(^|\.)([qkv]|kv|prob)_(scale|zero_point)$")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_INPUT_TRANSFORM = re.compile(r"(pre_quant_scale|act_pre_scale|\.input_rotation|\.channel_scales)$")


def decode(files: Sequence[TensorFile]) -> None:
    """Decodes the quantized weights of one model in place, marks their scales, and reports parts that are lost."""
    model = Model(files)
    # Where a reader has found codes in a graph, the graph says which parts belong together, and the names do not.
    if any(tensor.is_opaque or tensor.is_quantized for tensor in model.tensors.values()):
        return
    modules = {module for file in files for module in _decode_weights(file, model)}
    _mark_parts(model, modules)
    if model.is_whole:
        find_lost_parts(model)


def _decode_weights(file: TensorFile, model: Model) -> Iterator[str]:
    """Decodes each quantized weight of a file, or marks it as opaque. Yields the prefix of its module."""
    for position, tensor in enumerate(file.tensors):
        if tensor.role != "data" or not tensor.size:
            continue
        try:
            if weight := _recognise(tensor, model):
                file.tensors[position] = weight.in_place_of(tensor)
                yield module_of(weight.name)
        except (ReadError, OSError) as error:
            file.fail(tensor.name, f"its quantization cannot be read: {cause_of(error)}")
        except (NotUnderstood, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            if model.config_error:
                file.fail(tensor.name, f"its quantization is unknown, because {model.config_error}")
            elif isinstance(error, Incomplete) and model.is_whole:
                file.report(rules.INCOMPLETE, tensor.name, str(error))
            tensor.mark_opaque()
            yield module_of(tensor.name)


def _mark_parts(model: Model, modules: Collection[str]) -> None:
    """Gives scales, zero points and the like the role "encoding". `modules` have quantized weights."""
    tensors = [tensor for file in model.files for tensor in file.tensors]
    codes_of = {name: tensor.stored for tensor in tensors if tensor.encoded for name in tensor.encoded.parts}
    for tensor in tensors:
        is_plain = not (tensor.encoded or tensor.is_opaque)
        if is_plain and (tensor.name in codes_of or _belongs_to_quantization(tensor, modules, model)):
            tensor.role, tensor.is_scale = "encoding", bool(_SCALE_NAME.search(tensor.name))
            tensor.scaled_codes = codes_of.get(tensor.name) if tensor.is_scale else None


def _recognise(tensor: Tensor, model: Model) -> QuantizedWeight | None:
    """The decoded weight that a tensor holds the codes of, or None if it is not quantized."""
    for layout in LAYOUTS:
        if weight := layout(tensor, model):
            for part in model.scheme.parts:
                if not model.get(f"{weight.name}_{part}"):
                    raise Incomplete(f"{weight.name}_{part} is absent, although the configuration calls for it")
            if layout in LINEAR_LAYER_LAYOUTS and _is_conv1d(weight, model):
                return weight._replace(source=Transposed(weight.source))
            return weight
    if _looks_quantized(tensor, model):
        raise NotUnderstood
    return None


def _is_conv1d(weight: QuantizedWeight, model: Model) -> bool:
    """Whether the weight is a Conv1D's, as in GPT-2. Those are held transposed, but quantized as linear layers."""
    if not _CONV1D.search(weight.name):
        return False
    model_type = model.config.get("model_type")
    require(model_type or not model.config_error)
    return model_type in _CONV1D_MODELS


def _looks_quantized(tensor: Tensor, model: Model) -> bool:
    """Whether a tensor in no known layout still seems to hold codes.

    Floats of 16 bits or more never do, except for the single column in which bitsandbytes may keep its codes.
    """
    name, is_weight = tensor.name, tensor.name.endswith(("weight", ".codes"))
    if is_wide_float(tensor):
        is_column = is_weight and tensor.shape[1:] == (1,)
        return is_column and (bool(model.get(f"{name}.absmax")) or model.scheme.method == "bitsandbytes")
    if CODES.search(name):
        return True
    stem = name.rpartition(".")[0]
    has_scales = any(model.get(f"{stem}.{each}") for each in _SCALES_BESIDE_CODES) or model.get(f"{name}.absmax")
    return is_weight and len(tensor.shape) > 1 and bool(has_scales or model.scheme.method)


def _belongs_to_quantization(tensor: Tensor, modules: Collection[str], model: Model) -> bool:
    """Whether a tensor that no decoded weight uses is still a quantizer's, such as a scale of activations."""
    name = tensor.name
    if not _PART_NAME.search(name):
        return False
    if _KV_CACHE_SCALE.search(name) and (tensor.size == 1 or tensor.shape[1:] == (1, 1)):
        return bool(modules or (model.scheme.method and not model.config_error))
    return any(
        name[:cut] in modules and _NOT_IN_SUBMODULE.match(name[cut:]) and _PART_NAME.search(name[cut:])
        for cut in module_name_ends(name)
    )


def _activation_transform_among(tensors: Sequence[Tensor]) -> str | None:
    """The name of a tensor that the quantizer applies to activations, if there is one.

    A plain model would ignore it.
    """
    is_awq = any(tensor.encoded and tensor.encoded.label.startswith("AWQ") for tensor in tensors)
    for tensor in tensors:
        # AWQ wraps an activation function, under whatever name it has, to divide each of its channels.
        divides_channels = is_awq and tensor.name.endswith(".scales") and len(tensor.shape) == 1
        if divides_channels or _INPUT_TRANSFORM.search(tensor.name):
            return tensor.name
    return None


def fold(files: Sequence[TensorFile]) -> None:
    """For --decode: turns the quantized tensors into plain ones under their decoded names, and drops their scales."""
    tensors = [tensor for file in files for tensor in file.tensors]
    if opaque := [tensor.name for tensor in tensors if tensor.is_opaque]:
        raise UsageError(f"cannot decode tensors that are {NOT_UNDERSTOOD}: {words.listing(opaque, most=2)}")
    transform = _activation_transform_among(tensors)  # It may be in another shard than the weight.
    for file in files:
        if any(tensor.is_quantized or tensor.role == "encoding" for tensor in file.tensors):
            _fold_file(file, transform)


def _fold_file(file: TensorFile, transform: str | None) -> None:
    model = Model([file])
    if model.scheme is UNKNOWN_SCHEME and model.config_error:
        raise UsageError(f"{file.path} cannot be decoded, because {model.config_error}")
    if transform or model.scheme.rotates:
        raise UsageError(
            f"{file.path} cannot be decoded: its weights are only right for activations that "
            f"{transform or 'a rotation in its configuration'} transforms"
        )
    file.others += [
        Item(Fate.LEFT_OUT, file.path, tensor.name, "folded into the decoded weight")
        for tensor in file.tensors
        if tensor.role == "encoding"
    ]
    if count := sum(tensor.is_quantized for tensor in file.tensors):
        file.notes.append(f"{file.path}: decoded {words.count(count, 'quantized tensor')} to float32, before any cast")
    file.tensors = [
        replace(tensor, name=tensor.decoded_name, encoded=None, origin=None) if tensor.is_quantized else tensor
        for tensor in file.tensors
        if tensor.role != "encoding"
    ]
    file.is_outdated = True
