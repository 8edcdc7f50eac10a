"""The table of the driver's entry points, held to NVIDIA's newest headers."""

import re
import subprocess
from collections import namedtuple
from itertools import pairwise

import pytest
from newest_cuda import ROOT, newest_cuda

TABLE = ROOT / "src/driver/table"
FIRST_WITH_VARIANTS = 7000
Row = namedtuple("Row", "symbol since variant loader simulator kind behaviour")


@pytest.fixture(scope="module")
def rows():
    found = re.findall(r"^ROW\((.*?)\)$", (TABLE / "entry_points.def").read_text(), re.M | re.S)
    fields = ([*map(str.strip, text.split(",", 6)), ""][:7] for text in found)
    return [Row(symbol, int(since), *rest) for symbol, since, *rest in fields]


@pytest.fixture(scope="module")
def headers():
    folder = newest_cuda("include")
    parts = ["", "GL", "EGL", "VDPAU"]
    paths = [*folder.glob("cuda*Typedefs.h"), *(folder / f"cuda{part}.h" for part in parts)]
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(p.read_text() for p in paths), flags=re.S)


def plain(symbol):
    return symbol.partition("_")[0]


def typedefs(headers):
    """The parameters of each name, version and variant."""
    found = re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)(?:_(pt..))?\s*\)\s*\((.*?)\);", headers, re.S)
    return {(name, int(since), variant or "_"): rest for name, since, variant, rest in found}


def count_of(parameters):
    return 0 if parameters == "void" else len(parameters.split(","))


def differences(rows, headers):
    versions, symbols = set(), set()
    for row in rows:
        if row.kind == "undeclared":
            continue
        versions.add((plain(row.symbol), row.since, "_"))
        symbols.add(row.symbol)
        if row.variant != "_":
            versions.add((plain(row.symbol), max(row.since, FIRST_WITH_VARIANTS), row.variant))
            symbols.add(f"{row.symbol}_{row.variant}")

    declared = set(re.findall(r"CUDAAPI\s+(cu[A-Z]\w+)\s*\(", headers))
    renamed = r"#\s*define\s+cu[A-Z]\w+\s+(?:__CUDA_API_(PT..)\()?(cu[A-Z]\w+)"
    for variant, symbol in re.findall(renamed, headers):
        declared |= {symbol, f"{symbol}_{variant.lower()}" if variant else symbol}
    declared.discard("cuGetProcAddress_v2_ptsz")  # An inline function of cuda.h.
    # The profiler's functions have a package of their own, and here only their types.
    declared |= {name for name, _, _ in typedefs(headers) if name.startswith("cuProfiler")}
    return (versions ^ set(typedefs(headers))) | (symbols ^ declared)


def test_each_function_and_version_has_a_row_and_no_row_is_invented(rows, headers):
    assert differences(rows, headers) == set()


@pytest.mark.parametrize(
    ("news", "missing"),
    [
        ("typedef CUresult (CUDAAPI *PFN_cuInit_v14000)(int a);", ("cuInit", 14000, "_")),
        ("typedef CUresult(CUDAAPI *PFN_cuInit_v7000_ptsz)(int a);", ("cuInit", 7000, "ptsz")),
        ("CUresult CUDAAPI cuMemTeleport(int a);", "cuMemTeleport"),
        ("#define cuMemFree cuMemFree_v3", "cuMemFree_v3"),
    ],
)
def test_news_in_the_headers_would_be_noticed(rows, headers, news, missing):
    assert differences(rows, f"{headers}\n{news}\n") == {missing}


def test_the_table_names_the_version_of_the_headers(headers):
    (version,) = re.findall(r"#define CUDA_VERSION (\d+)", headers)
    assert f"kNewestCuda = {version};" in (TABLE / "entry_points.hpp").read_text()


def test_the_rows_are_in_the_order_that_the_search_needs(rows):
    keys = [(plain(row.symbol), row.since) for row in rows]
    assert keys == sorted(set(keys))
    for before, row in pairwise(rows):
        number = int(before.symbol.partition("_v")[2] or 1) + 1
        is_newer = plain(row.symbol) == plain(before.symbol)
        assert row.symbol == plain(row.symbol) + (f"_v{number}" if is_newer else "")


def test_a_row_has_a_behaviour_if_its_kind_needs_one(rows, headers):
    for row in rows:
        assert bool(row.behaviour) == (row.kind not in ("harmless", "undeclared")), row
        assert row.kind != "undeclared" or not re.search(rf"\b{row.symbol}\b", headers), row


def test_no_newer_version_of_a_guarded_function_is_harmless(rows):
    for before, row in pairwise(rows):
        if plain(row.symbol) == plain(before.symbol) and before.kind != "harmless":
            assert row.kind == before.kind, row


def test_behaviours_and_our_own_types_fit_the_headers(rows, headers, tmp_path):
    parameters = typedefs(headers)
    checks = [
        f'static_assert(takes(&({row.behaviour})) == {count_of(declared)}, "{row.symbol}");'
        for row in rows
        if row.behaviour and (declared := parameters[plain(row.symbol), row.since, "_"])
    ]
    places = {"source.place": "src.type", "source.address": "src.op.ptr.ptr", "bytes": "size"}
    places |= {"target.place": "dst.type", "target.address": "dst.op.ptr.ptr", "flags": "flags"}
    checks += [
        f"static_assert(offsetof(FabricCopy, {ours}) == offsetof(Copy, {theirs}));"
        for ours, theirs in places.items()
    ]
    source = tmp_path / "checks.cpp"
    source.write_text(f"""
        #include "guard/entry_points.cpp"
        namespace moorage::guard {{
        constexpr auto Null = NullStream::legacy;
        template <typename Real, typename... Arguments>
        constexpr int takes(CUresult (*)(Real, Arguments...)) {{ return sizeof...(Arguments); }}
        using Copy = CUDA_FABRIC_COPY_BATCH_OP;
        static_assert(sizeof(FabricCopy) == sizeof(Copy));
        static_assert(int(FabricCopy::Place::pointer) == CU_FABRIC_COPY_OPERAND_TYPE_POINTER);
        static_assert(int(FabricCopy::Place::endpoint) ==
                      CU_FABRIC_COPY_OPERAND_TYPE_LOGICAL_ENDPOINT);
        static_assert(kLocalityDomain == CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN);
        static_assert(offsetof(CUmemLocation, localized.deviceId) == offsetof(CUmemLocation, id));
        {" ".join(checks)}
        }}
    """)
    folders = [f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}", f"-I{newest_cuda('include')}"]
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", "-w", *folders, source], check=True)
