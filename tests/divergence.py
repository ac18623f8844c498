"""Finds barriers in PTX that only some of a warp's threads reach together, which hangs a GPU."""

import functools
import operator
import re

_REGISTER = r"%[a-z]+\d+"


def divergent_barriers(ptx):
    """The labels of the blocks that hold one."""
    ptx = re.sub(r"(bra\S*\s+\$L\w+;)", r"\1\n#", re.sub(r"//.*", "", ptx))  # A block also ends at a branch.
    for name, targets in re.findall(r"(\S+):\s*\.branchtargets([^;]*);", ptx):
        ptx = ptx.replace(targets, "").replace(f", {name};", targets)
    pieces = re.split(r"^(\$L__BB\w+):|^#", ptx, flags=re.MULTILINE)
    labels, blocks = [None, *pieces[1::2]], pieces[::2]
    after = [_successors(i, block, labels) for i, block in enumerate(blocks)]
    meets, varying = _post_dominators(after), _varying_in_a_warp(ptx)
    found = set()
    for i, block in enumerate(blocks):
        condition = re.search(rf"@!?({_REGISTER}) bra\S*\s+\$L", block)
        apart = list(after[i]) if condition and condition[1] in varying else []
        for j in apart:
            if j < len(blocks) and not (meets[i] >> j & 1 and j != i):
                found |= {labels[j] or j} if re.search(r"\bbar\.sync", blocks[j]) else set()
                apart.extend(k for k in after[j] if k not in apart)
    return found


def _successors(index, block, labels):
    """One past the last block is the exit."""
    jumps = [labels.index(label) for label in re.findall(r"\$L__BB\w+", block)]
    if re.search(r"^\s*(ret|exit);", block, re.MULTILINE):
        return [len(labels)]
    return jumps if re.search(r"^\s*(bra\S*\s+\$L|brx)", block, re.MULTILINE) else [*jumps, index + 1]


def _post_dominators(after):
    """For each block, a bit for each that all ways from it to the exit pass."""
    sets, before = [-1] * len(after) + [1 << len(after)], None
    while sets != before:
        before = list(sets)
        for i in reversed(range(len(after))):
            sets[i] = 1 << i | functools.reduce(operator.and_, (sets[j] for j in after[i]))
    return sets


def _varying_in_a_warp(ptx):
    threads = set(re.findall(rf"({_REGISTER}), %(?:tid\.x|laneid)", ptx))
    varying, readers = [*threads, *re.findall(rf"elect\.sync\s+\S+\|({_REGISTER})", ptx)], {}
    for name, result, rest in re.findall(r"^\s*([\w.:]+)\s+(\{[^}]*\}|%\w+),(.*);", ptx, re.MULTILINE):
        sources, last = re.findall(_REGISTER, rest), rest.split(",")[-1].strip()
        numbers_warps = name.startswith("shr") and sources[0] in threads and last.isdigit() and int(last) >= 5
        for source in [] if numbers_warps or name.startswith("shfl.sync.idx") else sources:
            readers.setdefault(source, []).extend(re.findall(_REGISTER, result))
    for register in varying:
        varying.extend(readers.pop(register, []))
    return set(varying)
