// One instruction, with both operands in the stage.
DEVICE void multiply_atom(Acc* acc, u32 stage, int warpgroup, int atom, int k, bool accumulate) {
  const u32 a = shared_address(a_tile_at(stage)), b = a + (B_TILE_AT - A_TILE_AT);
  wgmma(acc, smem_descriptor<SmemA>(a, atom_m(warpgroup, 0), atom_m(0, atom), k),
        smem_descriptor<SmemB>(b, atom_n(warpgroup, 0), atom_n(0, atom), k), accumulate);
}
