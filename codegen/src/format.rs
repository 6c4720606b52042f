//! Writes the `Format` struct of `decode.cuh` for a layout. The bit tricks follow the element type, never the scheme.

use sinter_quant::{Affine, CodeOrder, Elem, Formula, Inner, LANE_COLS, Layout, Plane, Table};

use crate::arithmetic::{float, formula};
use crate::writer::{Writer, constants};

/// A shifted code is too small by up to 2^133. The scale makes up at most this many powers of two, so that scales up to
/// 2^24 still fit a bf16, and the finished sum makes up the rest.
const MAX_SCALE_POWER: i32 = 102;
/// An integer in the low byte of a bf16 is this many powers of two too small.
const INTEGER_POWER: i32 = 133;
/// Centring multiplies such an integer by a bf16, which makes up at most 127 of those powers.
const MIN_CENTRED_POWER: usize = 6;

/// The bodies of a format's `factors` and `weights`, and the factor that its sums lack.
struct Decoder {
    factors: String,
    weights: String,
    unit: f32,
}

/// How two codes become two bf16 with no arithmetic on single weights.
struct CodePair {
    text: String,
    /// The powers of two by which the result is too small, less `place`.
    lacking: i32,
    place: String,
    /// What was added to the codes to make them unsigned.
    bias: f32,
    /// `None` for floats.
    integer_bits: Option<usize>,
}

/// `scales_sums` adds what `scaled_sums.cuh` needs.
pub(crate) fn define(writer: &mut Writer, layout: &Layout, scales_sums: bool) -> String {
    let affine = if let Inner::Affine(affine) = &layout.form.inner { Some(affine) } else { None };
    let fast = affine.and_then(|affine| pair_decoder(writer, layout, affine));
    let Decoder { factors, weights, unit } = fast.unwrap_or_else(|| single_decoder(writer, layout));
    let (mut members, mut loads, mut copies) = (String::new(), String::new(), String::new());
    for (number, section) in layout.sections.iter().enumerate() {
        let is_aligned = section.fields.len() > 1 && section.offset.is_multiple_of(8);
        let (bits, groups, words) = (section.entry_bits, section.groups, section.lane_words());
        members += &format!("Entry<{bits}, {groups}, {words}, {is_aligned}> entry{number};\n");
        let part = if section.is_shared { "shared" } else { "own" };
        loads += &format!("sections.entry{number}.load({part} + {});\n", section.offset);
        if section.is_shared {
            copies += &format!("to.entry{number} = from.entry{number};\n");
        }
    }
    let outer = times_outer(layout);
    let sizes = constants(&[
        ("BITS", layout.code_order.map_or(0, |_| layout.code_words())),
        ("OWN_BYTES", layout.own_bytes),
        ("RECORD_BYTES", layout.record_bytes),
        ("RUN_PAIRS", affine.map_or(LANE_COLS, |affine| affine.run_cols) / 2),
    ]);
    let text = format!(
        "{sizes}struct Sections {{\n{members}}};\n\
         static DEVICE void load_sections(const u8* own, const u8* shared, Sections& sections) {{\n{loads}}}\n\
         static DEVICE void copy_shared(const Sections& from, Sections& to) {{\n{copies}}}\n\
         static DEVICE PairFactors factors(const Sections& sections, int half, int col) {{\nreturn {factors};\n}}\n\
         static DEVICE u32 weights(const u32* words, const Sections& sections, PairFactors factors, int half, \
         int pair) {{\n\
         const int number = half * LANE_PAIRS + pair;\nreturn {weights};\n}}\n\
         static DEVICE float outer(const u8* matrix, int row) {{ return {}{outer}; }}\n",
        float(unit),
    );
    let further = affine.filter(|_| scales_sums).and_then(|affine| bare_codes(writer, layout, affine, unit));
    writer.define("Format", text + &further.unwrap_or_default())
}

/// Multiplies by the outer factor of `row`, if `matrix` has one.
pub(crate) fn times_outer(layout: &Layout) -> String {
    let row = if layout.outer_per_row { "row" } else { "0" };
    let product = |_| format!(" * ((const float*)(matrix + {}))[{row}]", layout.outer_offset());
    layout.form.outer.as_ref().map_or(String::new(), product)
}

/// The members that give codes and their factors separately.
fn bare_codes(writer: &mut Writer, layout: &Layout, affine: &Affine, unit: f32) -> Option<String> {
    let CodePair { mut text, lacking, place, bias, .. } = code_pair(writer, layout)?;
    let mut lookup = String::new();
    if let Some(table) = &layout.planes[0].table {
        let (mut bytes, _) = table.bytes()?;
        if layout.code_order.is_some() {
            bytes = (0..256).flat_map(|both| [bytes[both % 16], 0, bytes[both / 16], 0]).collect();
            text = "*table.entry(nibble_pair(words, number))".into();
        } else {
            text = format!("grid_pair<{}>(table.entry({}), pair)", table.width, field(layout, 0, "2 * pair"));
        }
        let (entries, entry_bytes) = layout.lookup_table()?;
        lookup = constants(&[("TABLE_ENTRIES", entries), ("ENTRY_WORDS", entry_bytes / 4)]);
        lookup += &format!("static DEVICE const u32* table() {{ return {}; }}\n", global_words(writer, &bytes));
    }
    let values = plane_values(writer, layout, &affine.factor_planes(), "col");
    let [scale, offset] = [(&affine.scale, 1.0), (&affine.offset, 0.0)]
        .map(|(term, absent)| term.as_ref().map_or(float(absent), |x| formula(x, &|at| values[at].clone())));
    let sizes = constants(&[("CODE_POWER", lacking as usize), ("HAS_OFFSET", affine.offset.is_some().into())]);
    Some(format!(
        "{sizes}static constexpr float ZERO = {}, UNIT = {};\n{lookup}\
         static DEVICE constexpr int place(int number) {{ return {place}; }}\n\
         template <class Table>\n\
         static DEVICE u32 codes(const u32* words, const Sections& sections, const Table& table, int half, \
         int pair) {{\n\
         const int number = half * LANE_PAIRS + pair;\nreturn {};\n}}\n\
         static DEVICE float scale(const Sections& sections, int half, int col) {{\nreturn {scale};\n}}\n\
         static DEVICE float offset(const Sections& sections, int half, int col) {{\nreturn {offset};\n}}\n",
        float(affine.zero + bias),
        float(unit),
        signed(layout, affine, text),
    ))
}

/// A pair of bf16 with the signs of its columns.
fn signed(layout: &Layout, affine: &Affine, pair: String) -> String {
    let Some(plane) = affine.signs else { return pair };
    format!("with_signs<{}>({pair}, {}, pair)", layout.planes[plane].elem.bits(), field(layout, plane, "2 * pair"))
}

/// The value that a plane gives to column `col`, where `row` points at the plane's row in its stored order.
pub(crate) fn element(writer: &mut Writer, plane: &Plane, row: &str, col: &str) -> String {
    value(writer, plane, &format!("plane_element<{}>({row}, ({col}) / {})", plane.elem.bits(), plane.tile_cols), col)
}

/// Decodes two weights with each instruction. `None` if the codes have no such trick.
fn pair_decoder(writer: &mut Writer, layout: &Layout, affine: &Affine) -> Option<Decoder> {
    let CodePair { text: codes, lacking, place, bias, integer_bits } = code_pair(writer, layout)?;
    let values = plane_values(writer, layout, &affine.factor_planes(), "col");
    let term =
        |term: &Option<Formula>, absent| term.as_ref().map_or(float(absent), |x| formula(x, &|at| values[at].clone()));
    let (zero, scale) = (affine.zero + bias, term(&affine.scale, 1.0));
    // An offset can cancel the scaled code, so the two must not be rounded to bf16 independently.
    let is_stored = |term: &Option<Formula>| term.as_ref().is_none_or(|term| stored_pair(layout, term).is_some());
    let rounds_safely = match affine.offset {
        None => zero.to_bits() << 9 == 0,
        Some(_) => zero == 0.0 && is_stored(&affine.scale) && is_stored(&affine.offset),
    };
    let (factors, weights, unit) = if (&affine.scale, &affine.offset, zero, lacking) == (&None, &None, 0.0, 0) {
        ("{}".into(), codes, 1.0)
    } else if rounds_safely {
        let power = MAX_SCALE_POWER.min(lacking);
        let factor =
            |factor: &Option<Formula>, absent, power| match factor.as_ref().and_then(|x| stored_pair(layout, x)) {
                Some(pair) => format!("both_halves(times_power_of_two({pair}, {power}), half)"),
                None => format!("both_halves({} * {})", term(factor, absent), float(2f32.powi(power))),
            };
        // A zero point that is a power of two gives an offset that rounds exactly as the scale does.
        let offset = match zero {
            0.0 => factor(&affine.offset, -0.0, power - lacking),
            _ => format!("both_halves({scale} * {})", float(-zero * 2f32.powi(power - lacking))),
        };
        let factors = format!("{{{}, {offset}}}", factor(&affine.scale, 1.0, power));
        (factors, format!("scaled({codes}, {place}, factors)"), 2f32.powi(lacking - power))
    } else {
        let power = integer_bits?.max(MIN_CENTRED_POWER);
        let less_zero = if zero == 0.0 { String::new() } else { format!(" - {} * {scale}", float(zero)) };
        let factors = format!("centred_factors<{power}>({scale}, {}{less_zero})", term(&affine.offset, 0.0));
        (factors, format!("centred<{power}>({codes}, {place}, factors)"), 1.0)
    };
    Some(Decoder { factors, weights: signed(layout, affine, weights), unit })
}

/// Computes each weight in f32.
fn single_decoder(writer: &mut Writer, layout: &Layout) -> Decoder {
    let [even, odd] = [0, 1].map(|odd| {
        let col = format!("2 * pair + {odd}");
        let mut values = plane_values(writer, layout, &Vec::from_iter(0..layout.planes.len()), &col);
        if layout.code_order.is_some() {
            let flip = match layout.planes[0].elem.code_bias() {
                0 => String::new(),
                bias => format!(" ^ {bias:#X}"),
            };
            let code = format!("code_at<BITS>(words, number, {odd}){flip}");
            values[0] = value(writer, &layout.planes[0], &code, &col);
        }
        inner_weight(layout, &values)
    });
    Decoder { factors: "{}".into(), weights: format!("pack_bf16({even}, {odd})"), unit: 1.0 }
}

/// A weight but for its outer factor, from each plane's value.
pub(crate) fn inner_weight(layout: &Layout, values: &[String]) -> String {
    let term = |term: &Formula| formula(term, &|plane| values[plane].clone());
    match &layout.form.inner {
        Inner::General(general) => term(general),
        Inner::Affine(Affine { zero, scale, offset, signs, .. }) => {
            let [scale, offset] =
                [(scale, 1.0), (offset, -0.0)].map(|(x, absent)| x.as_ref().map_or(float(absent), term));
            let sign = signs.map_or(float(1.0), |plane| values[plane].clone());
            format!("(({} - {}) * {scale} + {offset}) * {sign}", values[0], float(*zero))
        }
    }
}

fn code_pair(writer: &mut Writer, layout: &Layout) -> Option<CodePair> {
    let Plane { elem, table, .. } = &layout.planes[0];
    let floats = |text, lacking| CodePair { text, lacking, place: "0".into(), bias: 0.0, integer_bits: None };
    let bytes = |text, bias| CodePair { bias, integer_bits: Some(8), ..floats(text, INTEGER_POWER) };
    Some(match (layout.code_order, table, *elem) {
        (Some(CodeOrder::Scattered), ..) => floats("scattered_pair(words, number)".into(), 126),
        (Some(CodeOrder::Consecutive), Some(table), _) => {
            let (entries, bias) = table.bytes()?;
            bytes(format!("nibble_table_pair<{}>(words, number)", words(&entries).join(", ")), bias)
        }
        (None, Some(table), _) if table.width >= 4 => {
            let (bias, index) = (table.bytes()?.1, field(layout, 0, "2 * pair"));
            let (width, words) = (table.width, table_words(writer, table));
            bytes(format!("grid_pair<{width}>({words} + {index} * {}, pair)", width / 4), bias)
        }
        (None, ..) | (_, Some(_), _) => return None,
        (.., Elem::BF16) => floats("words[number]".into(), 0),
        (.., Elem::Float { exp: exp @ 1..=7, man }) if elem.bits() <= 8 => {
            floats(format!("minifloat_pair<{exp}, {man}>(words, number)"), 128 - (1 << (exp - 1)))
        }
        _ if elem.encoding().exponent_bits == 0 && elem.bits() <= 8 => CodePair {
            place: "integer_place<BITS>(number)".into(),
            integer_bits: Some(elem.bits()),
            ..bytes("integer_pair<BITS>(words, number)".into(), elem.code_bias() as f32)
        },
        _ => return None,
    })
}

/// A factor that is one narrow plane as it stands, for both of a lane's halves at once, as a pair of bf16.
fn stored_pair(layout: &Layout, factor: &Formula) -> Option<String> {
    let Formula::Input(plane) = *factor else { return None };
    let (number, _) =
        layout.field(plane).filter(|(at, field)| layout.sections[*at].fields.len() == 1 && field.count == 1)?;
    match layout.planes[plane].elem {
        Elem::BF16 => Some(format!("sections.entry{number}.words[0]")),
        Elem::Float { exp: exp @ 1..=7, man } if exp + man == 7 => {
            Some(format!("sections.entry{number}.widened<{exp}, {man}>()"))
        }
        _ => None,
    }
}

/// By plane, the value at one of a lane's columns. It is empty for a plane that is not wanted, or in no section.
fn plane_values(writer: &mut Writer, layout: &Layout, wanted: &[usize], col: &str) -> Vec<String> {
    let value_of = |(number, plane): (usize, &Plane)| match layout.field(number) {
        Some(_) if wanted.contains(&number) => value(writer, plane, &field(layout, number, col), col),
        _ => String::new(),
    };
    layout.planes.iter().enumerate().map(value_of).collect()
}

/// The bits of a plane's element for one of a lane's columns.
fn field(layout: &Layout, plane: usize, col: &str) -> String {
    let (number, field) = layout.field(plane).expect("a section holds every inner plane");
    let element = match field.count {
        1 => "half".into(),
        count => format!("(half * {count} + ({col}) / {})", LANE_COLS / count),
    };
    let (bits, first, stride) = (layout.planes[plane].elem.bits(), field.first_bit, field.stride_bits);
    // The padding of an element is zero, and a whole byte is the quicker to extract.
    format!("sections.entry{number}.field<{}>({first} + {element} * {stride})", bits.max(stride))
}

/// The value of an element, from an expression for its bits.
pub(crate) fn value(writer: &mut Writer, plane: &Plane, bits: &str, col: &str) -> String {
    if let Some(table) = &plane.table {
        let (kind, bias) = table.bytes().map_or(("float", 0.0), |(_, bias)| ("u8", bias));
        let words = table_words(writer, table);
        return format!("(table_value<{kind}, {}>({words}, {bits}, {col}) - {})", table.width, float(bias));
    }
    match plane.elem {
        Elem::Float { exp, man } => format!("decode_float<{exp}, {man}>({bits})"),
        Elem::UInt { .. } => format!("(float)({bits})"),
        Elem::Int8 => format!("(float)(signed char)({bits})"),
        Elem::PowerOfTwo => format!("decode_power_of_two({bits})"),
    }
}

/// A pointer to a table in global memory: as bytes if it fits them, or else as floats.
fn table_words(writer: &mut Writer, table: &Table) -> String {
    let floats = || table.values.iter().flat_map(|value| value.to_le_bytes()).collect();
    global_words(writer, &table.bytes().map_or_else(floats, |(bytes, _)| bytes))
}

fn global_words(writer: &mut Writer, bytes: &[u8]) -> String {
    let lines: String = words(bytes).chunks(12).map(|line| line.join(", ") + ",\n").collect();
    let text = format!(
        "static DEVICE const u32* words() {{\nalignas(8) static const u32 all[] = {{\n{lines}}};\nreturn all;\n}}\n"
    );
    format!("{}::words()", writer.define("Table", text))
}

fn words(bytes: &[u8]) -> Vec<String> {
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    bytes.chunks(4).map(|bytes| format!("{:#X}u", word(bytes))).collect()
}
