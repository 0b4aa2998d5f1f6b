"""What a layer does in its block, from the names that transformers' modules have."""

import re

_ATTENTION = {
    "q": "q query",
    "k": "k key",
    "v": "v value",
    "qkv": "qkv wqkv c_attn query_key_value in_proj_weight",
    "q_a": "q_a",
    "q_b": "q_b",
    "kv_a": "kv_a kv_a_proj_with_mqa",
    "kv_b": "kv_b",
    "o": "o wo c out output output.dense dense proj projection",
}
_MLP = {
    "gate": "gate w1 wi_0",
    "up": "up w3 wi wi_1 fc1 fc_in c_fc lin1 linear1 dense_h_to_4h intermediate.dense intermediate_dense",
    "gate_up": "gate_up input_linear",
    "down": "down w2 wo fc2 fc_out c lin2 linear2 dense_4h_to_h output.dense output_dense output_linear",
}
_ATTENTION_ROLES, _MLP_ROLES = (
    {name: role for role, names in roles.items() for name in names.split()} for roles in (_ATTENTION, _MLP)
)
# The block, and the layer's name in it. BERT nests its layers once more, and some wrap each in a module.
_PLACE = re.compile(r"(?:(.*?)\.)??(?:self\.)?((?:output|intermediate)\.dense|[^.]+?)(?:(?<=_proj)\.linear)?")
_AFFIXES = re.compile(r"^linear_|_(proj|lin)$")
_IS_ATTENTION = re.compile(r"(attn|attention)[^.]*$", re.IGNORECASE)
_IS_CROSS_ATTENTION = re.compile(r"(cross|encoder_att|encdec|encoder_decoder)[^.]*$", re.IGNORECASE)


def block_and_role(path: str) -> tuple[str, str]:
    """The role is empty unless the layer has a usual name, in one of a model's numbered blocks."""
    found = _PLACE.fullmatch(path)
    assert found is not None
    block, name = found[1] or "", _AFFIXES.sub("", found[2].lower())
    if name == "shared_expert_gate":
        return block, "shared_router"
    if not re.search(r"\.\d+(\.|$)", block):
        return block, ""
    return block, (_ATTENTION_ROLES if _IS_ATTENTION.search(block) else _MLP_ROLES).get(name, "")


def is_cross_attention(block: str) -> bool:
    return bool(_IS_CROSS_ATTENTION.search(block))


def own_name(path: str, wrappers: set[str]) -> str:
    """For a layer with no usual role: its path from its numbered block, or else from the model."""
    inside = re.split(r"\.\d+\.", re.sub(r"(\.\d+)+$", "", path))[-1]
    return ".".join(name for name in inside.split(".") if name not in wrappers)
