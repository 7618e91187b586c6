"""Migrations from version 1. Field names are literals, so that a rename in the code cannot alter them."""

from typing import Any

from pipeline.storage.dataset import upgrade_data_settings_v1
from pipeline.storage.versioning import Document


def _name_fields(names: str, values: list[Any]) -> Document:
    return dict(zip(names.split(), values, strict=True))


def upgrade_architecture_v1(values: list[Any]) -> Document:
    """Version 1 stored positional arrays."""
    image, classes, stem, blocks, options = values
    layer_fields = "position inputs bottleneck operation growth stride"
    return {
        "image": _name_fields("height width channels", image),
        "classes": classes,
        "stem": stem,
        "blocks": [[_name_fields(layer_fields, layer) for layer in block] for block in blocks],
        "layer_options": _name_fields("activation batch_norm dropout transition", options),
    }


def _rename_keys(document: Document, **new_names: str) -> Document:
    return {new_names.get(key, key): value for key, value in document.items()}


def upgrade_settings_v1(settings: Document, data: Document) -> Document:
    """Version 1 had only SGD, timed the module, and its early files lack `gpu_kernels`, `founder` and `distort`."""
    recipe = {"distort": False, "optimizer": "sgd", "crop": 1.0, "fine_tune_factor": 1.0, "start_resolution": 1.0}
    return (
        {"gpu_kernels": None}
        | settings
        | {
            "data": upgrade_data_settings_v1(settings["data"], data["name"]),
            "space": {"pretrained": "auto", "backbones": None, "resolutions": None} | settings["space"],
            "budget": {"flash": None, "ram": None, "latency_format": "torch"} | settings["budget"],
            "objective": {"flash": 0.0, "ram": 0.0} | settings["objective"],
            "search": {"founder": False} | recipe | settings["search"],
            "retrain": {"min_steps": None, "total_steps": None} | recipe | settings["retrain"],
        }
    )


def _upgrade_result_v1(outcome: float | str) -> Document:
    return {"value": None, "failure": outcome} if isinstance(outcome, str) else {"value": outcome, "failure": None}


def _upgrade_trainings_v1(trainings: Document) -> Document:
    return {
        name: {key: training[key] for key in ("step", "loss_sum", "seconds", "curve")}
        | {"rung": 0, "schedule_start": 0}
        | {"result": None if training["outcome"] is None else _upgrade_result_v1(training["outcome"])}
        for name, training in trainings.items()
    }


def _upgrade_children_v1(children: list[Document]) -> list[Document]:
    return [child | {"flash_bytes": None, "ram_bytes": None} for child in children]


def upgrade_search_state_v1(state: Document) -> Document:
    """Version 1 had no explicit phase, and held the strategy's and the evaluator's state as well."""
    phase = "evolution" if state["stop_reason"] is None else "final_scoring"
    if any(child["final_fitness"] is not None for child in state["history"]):
        phase = "finalists"
    evaluator = state["settings"]["search"]["evaluator"]
    unchanged = "id data generation steps seconds hardware stop_reason winner"
    return {key: state[key] for key in unchanged.split()} | {
        "settings": upgrade_settings_v1(state["settings"], state["data"]),
        "history": _upgrade_children_v1(state["history"]),
        "is_warm_start": state["warm"],
        "shares_weights": evaluator != "scratch",
        "supports_rescoring": evaluator == "bank",
        "fitness_is_accuracy": True,
        "phase": phase if state["winner"] is None else "finished",
        "last_improved_generation": state["improved"],
        "best_founder": None,
        "finalist_count": None,
        "skips_evolution": False,
    }


def upgrade_bank_v1(document: Document) -> Document:
    old = document["search"]
    state = upgrade_search_state_v1(old)
    evaluator_state = {"results": {birth: _upgrade_result_v1(score) for birth, score in old["scores"].items()}}
    if state["supports_rescoring"]:
        evaluator_state["warmup_round_count"] = old["warmed"]
        evaluator_state |= {key: old[key] for key in ("round_step", "bank_step")}
    return {
        "state": state,
        "pending_children": _upgrade_children_v1(old["brood"]),
        "latencies": old["latencies"],
        "strategy_state": old["strategy"],
        "evaluator_state": evaluator_state,
        "pretrained": {"sources": {}},
        # Version 1 kept no scores of single images, so its finalists train again.
        "trainings": _upgrade_trainings_v1(document["trainings"]) if state["phase"] != "finalists" else {},
    }


def upgrade_plan_v1(document: Document) -> Document:
    """For retrainings and audits."""
    plan = _rename_keys(document["plan"], search="search_id", search_run="search_run_id")
    for old, new in {"entrants": "candidates", "trials": "baseline_candidates", "subjects": "samples"}.items():
        if old in plan:
            plan[new] = [row | {"architecture": upgrade_architecture_v1(row["architecture"])} for row in plan.pop(old)]
    plan |= {"settings": upgrade_settings_v1(plan["settings"], plan["data"]), "pretrained": {"sources": {}}}
    trainings = _upgrade_trainings_v1(document["trainings"])
    if "candidates" in plan:
        plan["curve_point_count"] = None
        selected_roles = {candidate["role"] for candidate in plan["candidates"]}
        for candidate in plan["baseline_candidates"]:  # an unfinished selection starts again, as for the finalists
            if candidate["role"] not in selected_roles:
                trainings.pop(candidate["name"], None)
    return {"plan": plan, "trainings": trainings}


def upgrade_audit_result_v1(document: Document) -> Document:
    return document | {"children": [child | {"param_count": None} for child in document["children"]]}
