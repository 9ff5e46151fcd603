"""Converting a model one store at a time, so that it works after each, and back."""

from collections.abc import Sequence

from torch import nn

from thinmm._models import attention, layers, llama, sharded
from thinmm._models.survey import Site, survey
from thinmm._models.variants import become, revert
from thinmm._models.weight import PackedTensor, format_of, release_cache
from thinmm._report import Report


def accelerate(model: nn.Module, format: str, fuse: bool, skip: Sequence[str]) -> Report:
    found = survey(model, skip)
    bytes_before = _weight_bytes(found.sites)
    waiting, fused = dict(found.sites), []
    for module in model.modules():
        kind = llama.fused_kind(module)
        if kind and not fuse:
            revert(module)
        elif kind and not _is_sharded(module) and any(m in waiting for m in module.modules()):
            attention.register()
            become(module, kind)
            if isinstance(module, llama.Block) and (group := _fusable(module, waiting)):
                for site in group:
                    become(site.module, site.kind)
                    del waiting[site.module]
                layers.store_together([site.module for site in group], format)
                fused.append(tuple(site.name for site in group))
        elif module in waiting:
            site = waiting.pop(module)
            _convert_alone(site, format)
            for partner in site.tied:
                waiting.pop(partner.module, None)
    sites = found.sites.values()
    for device in {site.module.weight.device for site in sites}:
        release_cache(device)
    return Report(
        changed={site.name: format_of(sharded.local(site.module.weight)) for site in sites},
        fused=fused,
        unpacked={s.name: s.stays_plain for s in sites if s.stays_plain and format != "plain"},
        skipped=found.skipped,
        bytes_before=bytes_before,
        bytes_after=_weight_bytes(found.sites),
    )


def restore(model: nn.Module) -> None:
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name in [name for name, held in module._parameters.items() if held is not None]:
            if layers.holds_window(getattr(module, name)):
                owners.setdefault(id(getattr(module, name)), []).append((module, name))
    for places in owners.values():
        parameter = layers.ordinary(getattr(*places[0]))
        for module, name in places:
            layers.replace_parameter(module, name, parameter)
    for module in model.modules():
        revert(module)


def _is_sharded(module: nn.Module) -> bool:
    return any(map(sharded.is_sharded, module.parameters()))


def _fusable(block: llama.Block, waiting: dict[nn.Module, Site]) -> list[Site]:
    members = block.input_layers()
    group = [waiting[layer] for layer in dict.fromkeys(members) if layer in waiting]
    is_free = all(s.kind is layers.Linear and not s.tied and not s.stays_plain for s in group)
    if len(group) < len(members) or not is_free or not llama.can_share_a_store(members):
        return []
    halves = {len(layer.weight) for layer in members}
    return [] if isinstance(block, llama.MLP) and len(halves) > 1 else group


def _convert_alone(site: Site, format: str) -> None:
    module, owners = site.module, [site, *site.tied]
    if site.stays_plain is None:
        (weight,) = layers.stored([module.weight], format, site.kind._transposed)
        for owner in owners:
            layers.replace_parameter(owner.module, "weight", weight)
    for owner in owners:
        become(owner.module, owner.kind)
        if isinstance(bias := owner.module._parameters.get("bias"), PackedTensor):
            layers.replace_parameter(owner.module, "bias", layers.ordinary(bias))


def _weight_bytes(sites: dict[nn.Module, Site]) -> int:
    """Of this rank, counting each store once."""
    weights = [sharded.local(module.weight) for module in sites]
    memories = [w._values if isinstance(w, PackedTensor) else w for w in weights]
    return sum({memory.data_ptr(): memory.nbytes for memory in memories}.values())
