"""Which instructions the kernels may use, in LLVM's names, such as "+avx2"."""

import llvmlite.binding as llvm
from numba import config
from numba.core import codegen

TRIPLE: str = llvm.get_process_triple()
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
IS_X86 = TRIPLE.startswith("x86_64")

# A dot product of bytes, signed ones by signed (`sext`) or unsigned (`zext`) ones.
_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {{
  %left = {extend} <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
"""
_ARM_PROBES = {"+dotprod": ("sext", "sdot"), "+i8mm": ("zext", "usdot")}


def arm_features(triple: str, cpu: str, listed: str) -> list[str]:
    """An Arm CPU's dot-product features, seen in what LLVM compiles a dot product to.

    LLVM knows them from the CPU's name, but leaves them out of the features that it lists.
    """
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, listed)

    def assembly(extend: str) -> str:
        return str(machine.emit_assembly(llvm.parse_assembly(_DOT_PRODUCT.format(extend=extend))))

    return [name for name, (extend, used) in _ARM_PROBES.items() if used in assembly(extend)]


def _features() -> list[str]:
    listed: str | None = config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    if not IS_ARM:
        return listed.split(",")
    codegen.initialize_llvm()
    cpu = config.CPU_NAME or llvm.get_host_cpu_name()
    return listed.split(",") + arm_features(TRIPLE, cpu, listed)


FEATURES = _features()
