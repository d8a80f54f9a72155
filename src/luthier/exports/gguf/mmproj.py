"""The second GGUF file, which holds SmolVLM's vision tower for llama.cpp."""

from pathlib import Path

import torch

from luthier.data.chat.vision import SmolVlm
from luthier.weights.merging import load_mapped, merge
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import tower_names


def has_mmproj(model_spec: ModelSpec) -> bool:
    """A checkpoint without an image processor can only have been trained on text."""
    return isinstance(model_spec.vision, SmolVlm) and model_spec.vision.identity is not None


def write_mmproj(model_spec: ModelSpec, path: Path, quant: str) -> None:
    """Its matrices are in 16 bits at least, since a tower is small and sensitive to rounding."""
    import gguf

    assert model_spec.vision is not None
    tower, processor = model_spec.config.vision_config, model_spec.vision.processor
    skeleton, _, _, tensors = merge(load_mapped(model_spec), model_spec, torch.float32)
    towers = tuple(f"{name}." for name in tower_names(skeleton))
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.num_hidden_layers)
    writer = gguf.GGUFWriter(path, "clip")
    try:
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(model_spec.width)
        writer.add_vision_projector_scale_factor(model_spec.config.scale_factor)
        writer.add_vision_image_size(tower.image_size)
        writer.add_vision_patch_size(tower.patch_size)
        writer.add_vision_embedding_length(tower.hidden_size)
        writer.add_vision_feed_forward_length(tower.intermediate_size)
        writer.add_vision_block_count(tower.num_hidden_layers)
        writer.add_vision_head_count(tower.num_attention_heads)
        writer.add_vision_attention_layernorm_eps(tower.layer_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean(list(processor.image_mean))
        writer.add_vision_image_std(list(processor.image_std))
        # With any size, llama.cpp shows a picture as tiles and then whole. With 0, it shows it only whole.
        writer.add_vision_preproc_image_size(processor.size["longest_edge"] if processor.do_image_splitting else 0)
        for name, values in tensors:
            if name.startswith(towers):
                is_narrow = quant != "F32" and values.ndim == 2 and ".embeddings." not in name
                array = (values.half() if is_narrow else values).contiguous().numpy()
                writer.add_tensor(str(known.get_name(name, try_suffixes=(".weight", ".bias"))), array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
