"""Preference objectives, as Axolotl and LLaMA-Factory name and set them."""

from collections.abc import Mapping
from typing import Any

from luthier.recipe.foreign.translation import Translation

AXOLOTL = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "simpo"}
LLAMA_FACTORY = {"sigmoid": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo"}
AXOLOTL_FIELDS = ("messages", "system", "prompt", "chosen", "rejected", "completion", "label", "tools")
AXOLOTL_STYLES = ("chat_template", "chatml", "llama3", "zephyr", "user_defined", "passthrough")
ORPO_REMARK = "is ORPO, whose supervised term covers the chosen answer here, and not its prompt."


def _axolotl_dpo(config: Translation, name: str) -> dict[str, Any]:
    variants = config.names("dpo_loss_type", "ipo" if name == "ipo" else "sigmoid")
    if variants not in (["sigmoid"], ["ipo"]):
        config.lacks("dpo_loss_type", "DPO loss but sigmoid and ipo")
    config.require_off("dpo_use_weighting dpo_norm_loss", "such variant of DPO")
    return {
        "variant": "ipo" if variants == ["ipo"] else "sigmoid",
        "label_smoothing": config.number("dpo_label_smoothing"),
        "supervised": config.number("rpo_alpha"),
    }


def of_axolotl(config: Translation) -> dict[str, Any]:
    """Nothing for supervised tuning. What Axolotl leaves unset has TRL's default."""
    if not config.is_on("rl"):
        return {}
    if (name := config.text("rl")) not in AXOLOTL:
        config.lacks("rl", f"{name!r:.40} objective, only {', '.join(AXOLOTL)}", "Run this config in Axolotl.")
        return {}
    trl = config.peek("trl")
    shared = config.number("rl_beta", config.number("dpo_beta", trl.get("beta") if isinstance(trl, Mapping) else None))
    if isinstance(trl, Mapping) and trl == {"beta": shared}:
        config.take("trl")
    loss: dict[str, Any] = {"beta": (config.number("orpo_alpha") if name == "orpo" else None) or shared or 0.1}
    if AXOLOTL[name] == "dpo":
        loss |= _axolotl_dpo(config, name)
    elif name == "kto":
        loss["good_weight"] = config.number("kto_desirable_weight")
        loss["bad_weight"] = config.number("kto_undesirable_weight")
    elif name == "simpo":
        loss |= {"margin": config.number("simpo_gamma"), "supervised": config.number("cpo_alpha", 1.0)}
    else:
        config.remark("rl", ORPO_REMARK)
    return {"objective": AXOLOTL[name], "loss": loss}


def axolotl_columns(dataset: Translation, kind: Any) -> dict[str, str]:
    """The columns that a data set's `type` or its own keys name. Those of Axolotl's named types are recognised."""
    holder = dataset.part("type") if isinstance(kind, Mapping) else dataset
    if not isinstance(kind, Mapping) and kind and str(kind).partition(".")[0] not in AXOLOTL_STYLES:
        dataset.lacks("type", f"prompt strategy {kind!r:.60}", "Use chat_template.default.")
    for name in ("prompt", "chosen", "rejected", "completion"):
        if holder.text(f"{name}_format", f"{{{name}}}") != f"{{{name}}}":
            holder.lacks(f"{name}_format", "key for such a format", "Remove it, and give a template with --template.")
    if isinstance(kind, Mapping) or str(kind).startswith(("user_defined", "passthrough")):
        dataset.remarks.append(f"{dataset.prefix}type: its texts are put into the chat template here.")
    columns = {name: holder.text(f"field_{name}") for name in AXOLOTL_FIELDS}
    return {name: column or name for name, column in columns.items()} if any(columns.values()) else {}


def of_llama_factory(config: Translation, stage: str | None) -> dict[str, Any]:
    if stage not in ("dpo", "kto"):
        return {}
    config.require_off("ref_model ref_model_adapters", "reference but the weights that a stage begins with")
    config.require_off("ld_alpha", "length-desensitized DPO")
    config.require_off("pref_bco_weight", "BCO term")
    if stage == "kto":
        config.require_off("pref_ftx", "supervised term for KTO")
    loss = {"beta": config.number("pref_beta", 0.1)}
    if stage == "kto":
        loss |= {"good_weight": config.number("kto_chosen_weight"), "bad_weight": config.number("kto_rejected_weight")}
        return {"objective": "kto", "loss": loss}
    objective = config.choice("pref_loss", LLAMA_FACTORY, "sigmoid", "preference loss")
    loss["supervised"] = config.number("pref_ftx", 0) + (objective == "orpo")
    if objective == "dpo":
        loss |= {"variant": config.text("pref_loss"), "label_smoothing": config.number("dpo_label_smoothing")}
    elif objective == "simpo":
        loss["margin"] = config.number("simpo_gamma")
    return {"objective": objective, "loss": loss}
