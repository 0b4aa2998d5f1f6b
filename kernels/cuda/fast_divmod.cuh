// Divisions that the host has prepared, since the hardware has no integer divider.
struct FastDivmod {
  int value;
  u32 multiplier, shift;

  DEVICE int quotient(int x) const { return (__umulhi(x, multiplier) + x) >> shift; }
  DEVICE int remainder(int x) const { return x - quotient(x) * value; }
};

// A length cut into parts that differ by one at most.
struct Partition {
  int shortest, longer_parts;

  DEVICE int begin(int part) const { return part * shortest + min(part, longer_parts); }
};
