//! Schemes: how a matrix is stored, as planes of elements and a formula over them.
//!
//! A file with choices stands for one `Scheme` per combination of them.

mod codec;
mod cut;
mod encoder;
mod integer;
mod lanes;
mod table;
mod words;

use std::sync::Arc;

use serde::Deserialize;
use sinter_quant::Axis;

pub use self::codec::{Codec, CodecPart};
use self::cut::BitsSyntax;
pub use self::encoder::{EncoderInput, EncoderStep};
use self::integer::{Program, Reg, Scope};
pub use self::table::parse_table;
use crate::expr::{Expr, ExprKind, Infix};
use crate::source::{Entries, Fault, Text, Version};
use crate::{Binary, Block, Cut, Diagnostic, Elem, Format, Formula, Plane, Source, Table, Unary, ValidValues};

const MAX_COMBINATIONS: usize = 256;
const MAX_PLANES: usize = Format::MAX_PLANES;

#[derive(Deserialize)]
#[serde(rename = "Scheme", deny_unknown_fields)]
struct SchemeSyntax<'a> {
    #[serde(rename = "version")]
    _version: Version,
    block: Option<Block>,
    #[serde(borrow, default)]
    choices: Entries<'a, Vec<Text<'a>>>,
    #[serde(default)]
    requires: Vec<Text<'a>>,
    planes: Entries<'a, PlaneSyntax<'a>>,
    value: Text<'a>,
    #[serde(default)]
    encode: Entries<'a, Text<'a>>,
    column_groups: Option<String>,
    #[serde(default)]
    unused: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename = "Plane", deny_unknown_fields)]
struct PlaneSyntax<'a> {
    #[serde(borrow)]
    elem: Text<'a>,
    per: Option<Text<'a>>,
    #[serde(default)]
    from: Vec<Origin>,
    #[serde(default)]
    cut: Vec<BitsSyntax<'a>>,
    table: Option<TableSyntax<'a>>,
    dtype: Option<String>,
    #[serde(default)]
    values: ValidValues,
}

#[derive(Deserialize)]
enum TableSyntax<'a> {
    File(#[serde(borrow)] Text<'a>),
    Signs,
}

/// Finds a table file by its name.
pub type Tables<'a> = &'a dyn Fn(&str) -> Option<Arc<Table>>;

/// Where a plane may be found, as a suffix of its module's name.
#[derive(Clone, Debug, Deserialize)]
pub enum Origin {
    Tensor(String),
    /// The suffix that the codec's parts lie below, then the codec's name.
    Codec(String, String),
    /// A tensor of words that is not in the plane's own order. See `Packing`.
    Packed {
        tensor: String,
        #[serde(default)]
        transposed: bool,
        #[serde(default)]
        along: Axis,
        #[serde(default)]
        order: Vec<usize>,
        #[serde(default)]
        plus: u8,
    },
}

/// How one plane of a scheme lies in a checkpoint.
#[derive(Clone, Debug)]
pub struct StoredPlane {
    pub name: String,
    pub elem: Elem,
    /// Empty if the plane is cut out of the scheme's blocks.
    pub from: Vec<Origin>,
    pub cut: Option<Arc<Cut>>,
    /// The safetensors dtype, if it is not the element's own (`U8` for elements that have none).
    pub dtype: Option<String>,
    pub values: ValidValues,
    tile: [Reg; 2],
    table: Option<Arc<Table>>,
}

#[derive(Clone, Debug)]
pub struct Scheme {
    pub name: String,
    /// The blocks that the tensor of weights consists of, if planes are cut out of them.
    pub block: Option<Block>,
    pub planes: Vec<StoredPlane>,
    /// Suffixes of tensors that may lie beside the planes, and are not read.
    pub unused: Vec<String>,
    /// The suffix of a tensor that, if it is there, gives each column's group.
    pub column_groups: Option<String>,
    /// Empty if weights cannot be written in this scheme.
    pub encoder: Vec<EncoderStep>,
    value: Formula,
    requires: Vec<(String, Reg)>,
    program: Program,
}

impl Scheme {
    /// Every combination of the file's choices, the first choices first.
    pub fn parse(name: &str, source: &Source, tables: Tables) -> Result<Vec<Scheme>, Diagnostic> {
        let syntax: SchemeSyntax = source.parse()?;
        let schemes = combinations(&syntax.choices)
            .and_then(|all| all.iter().map(|chosen| Scheme::instantiate(name, &syntax, chosen, tables)).collect());
        schemes.map_err(|fault| source.locate(fault))
    }

    /// The format of a `[rows, cols]` matrix, or the requirement that this size does not meet.
    pub fn format(&self, rows: usize, cols: usize) -> Result<Format, String> {
        let values = self.program.constants(&[rows as i64, cols as i64], &[]);
        if let Some((text, _)) = self.requires.iter().find(|(_, reg)| values[*reg] == 0) {
            return Err(format!("it requires `{text}`"));
        }
        let widths = self.planes.iter().filter_map(|plane| plane.table.as_ref()).map(|table| table.width);
        if let Some(step) =
            self.block.iter().map(|block| block.cols).chain(widths).find(|step| !cols.is_multiple_of(*step))
        {
            return Err(format!("it requires `cols % {step} == 0`"));
        }
        if self.planes[0].table.is_none() && !(cols * self.planes[0].elem.bits()).is_multiple_of(8) {
            return Err(format!("{cols} codes do not fill whole bytes"));
        }
        let planes = self.planes.iter().map(|plane| match plane.tile.map(|reg| values[reg]) {
            [tile_rows, tile_cols] if tile_rows > 0 && tile_cols > 0 => Ok(Plane {
                name: plane.name.clone(),
                elem: plane.elem,
                tile_rows: (tile_rows as usize).min(rows),
                tile_cols: (tile_cols as usize).min(cols),
                table: plane.table.clone(),
            }),
            tile => Err(format!("plane `{}` has the empty tile {tile:?}", plane.name)),
        });
        Ok(Format { scheme: self.name.clone(), planes: planes.collect::<Result<_, _>>()?, value: self.value.clone() })
    }

    fn instantiate<'a>(
        name: &str,
        syntax: &SchemeSyntax<'a>,
        chosen: &[(&'a str, &'a str)],
        tables: Tables,
    ) -> Result<Self, Fault<'a>> {
        let mut scope = Scope::new(&["rows", "cols"], &[]);
        for &(choice, value) in chosen.iter().filter(|(_, value)| value.parse::<i64>().is_ok()) {
            scope.define(choice, value)?;
        }
        let names: Vec<&str> = syntax.planes.0.iter().map(|(name, _)| *name).collect();
        if !(1..=MAX_PLANES).contains(&names.len()) {
            return Err(Fault::new(syntax.value.0, format!("a scheme has 1 to {MAX_PLANES} planes")));
        }
        syntax.block.map(cut::check_block).transpose()?;
        let mut planes = Vec::new();
        for (name, plane) in &syntax.planes.0 {
            let spelling = chosen.iter().find(|(choice, _)| *choice == plane.elem.0).map_or(plane.elem.0, |c| c.1);
            let elem = parse_elem(spelling)?;
            let table = plane.table.as_ref().map(|table| find_table(table, elem, tables)).transpose()?;
            let is_vector = table.as_ref().is_some_and(|table| table.width > 1);
            if let (true, Some(Text(per))) = (planes.is_empty() && !is_vector, plane.per) {
                return Err(Fault::new(per, "the first plane holds one code per weight, and takes no `per`"));
            }
            if plane.from.is_empty() == plane.cut.is_empty() {
                return Err(Fault::new(name, "expected at least one entry in `from`, or else a `cut`"));
            }
            if elem.bits() != 8 && plane.from.iter().any(|origin| matches!(origin, Origin::Codec(..))) {
                return Err(Fault::new(spelling, "a codec fills a plane of 8-bit elements"));
            }
            let per = Expr::parse(plane.per.map_or("[1, 1]", |per| per.0))?;
            let tile = match &per.kind {
                ExprKind::List(sizes) if sizes.len() == 2 => [scope.compile(&sizes[0])?, scope.compile(&sizes[1])?],
                _ => return Err(Fault::new(per.text, "expected `[tile rows, tile columns]`")),
            };
            // A tile that depends on the matrix's size differs between these two, and counts as empty.
            let [small, large] = [1, 1 << 40].map(|size| scope.program.constants(&[size, size], &[]));
            let fixed_tile = tile.map(|reg| if small[reg] == large[reg] { small[reg].max(0) } else { 0 });
            let fits = table.as_ref().map_or(Ok(()), |table| table.check(elem, fixed_tile.map(|size| size as usize)));
            fits.map_err(|why| Fault::new(name, why))?;
            let cut = match syntax.block {
                _ if plane.cut.is_empty() => None,
                Some(block) => Some(Arc::new(cut::parse(name, &plane.cut, block, elem.bits(), fixed_tile)?)),
                None => return Err(Fault::new(name, "`cut` needs the scheme's `block`")),
            };
            let (from, dtype, values) = (plane.from.clone(), plane.dtype.clone(), plane.values);
            planes.push(StoredPlane { name: name.to_string(), elem, from, cut, dtype, values, tile, table });
        }
        if syntax.column_groups.is_some() && planes.iter().skip(2).any(|plane| plane.tile != planes[1].tile) {
            return Err(Fault::new(names[1], "with `column_groups`, all planes but the codes have the same `per`"));
        }
        let requires = scope.conditions(&syntax.requires)?;
        let value = formula(&Expr::parse(syntax.value.0)?, &names)?;
        let encoder = encoder::parse(&syntax.encode, &names)?;
        let (name, unused, column_groups) = (name.to_owned(), syntax.unused.clone(), syntax.column_groups.clone());
        if syntax.block.is_some() && planes[0].cut.is_none() {
            return Err(Fault::new(names[0], "with a `block`, the codes need a `cut`"));
        }
        if !encoder.is_empty() && planes.iter().any(|plane| plane.table.is_some()) {
            return Err(Fault::new(names[0], "`encode` cannot search a table"));
        }
        Ok(Scheme {
            name,
            block: syntax.block,
            column_groups,
            planes,
            unused,
            encoder,
            value,
            requires,
            program: scope.program,
        })
    }
}

type Chosen<'a> = Vec<(&'a str, &'a str)>;

fn combinations<'a>(choices: &Entries<'a, Vec<Text<'a>>>) -> Result<Vec<Chosen<'a>>, Fault<'a>> {
    let mut all = vec![Vec::new()];
    for (number, (name, values)) in choices.0.iter().enumerate() {
        if values.is_empty() || all.len() * values.len() > MAX_COMBINATIONS || number >= MAX_COMBINATIONS {
            return Err(Fault::new(name, format!("choices must give 1 to {MAX_COMBINATIONS} combinations")));
        }
        let extend = |chosen: &Chosen<'a>, value: &Text<'a>| [&chosen[..], &[(*name, value.0)]].concat();
        all = all.iter().flat_map(|chosen| values.iter().map(move |value| extend(chosen, value))).collect();
    }
    Ok(all)
}

fn find_table<'a>(syntax: &TableSyntax<'a>, elem: Elem, tables: Tables) -> Result<Arc<Table>, Fault<'a>> {
    match *syntax {
        TableSyntax::File(Text(name)) => {
            tables(name).ok_or_else(|| Fault::new(name, format!("there is no schemes/tables/{name}.ron")))
        }
        TableSyntax::Signs if (7..=8).contains(&elem.bits()) => Ok(Arc::new(Table::signs(elem.bits()))),
        TableSyntax::Signs => Err(Fault::new("", "`Signs` takes elements of `u7` or `u8`")),
    }
}

fn parse_elem(text: &str) -> Result<Elem, Fault<'_>> {
    Elem::named(text).ok_or_else(|| Fault::new(text, format!("expected {} or a choice", Elem::listed_names())))
}

/// Reads a scheme's `value`, as `Formula::spell` writes it.
pub fn parse_formula(text: &str, inputs: &[&str]) -> Result<Formula, String> {
    Expr::parse(text).and_then(|expr| formula(&expr, inputs)).map_err(|fault| fault.message)
}

/// Arithmetic on numbers and on `inputs`, which are numbered in order.
pub(crate) fn formula<'a>(expr: &Expr<'a>, inputs: &[&str]) -> Result<Formula, Fault<'a>> {
    let unexpected = || Fault::new(expr.text, format!("expected numbers and `{}` with + - * /", inputs.join("`, `")));
    let operand = |x: &Expr<'a>| formula(x, inputs).map(Box::new);
    Ok(match &expr.kind {
        ExprKind::Int(value) => Formula::Const(*value as f32),
        ExprKind::Float(value) => Formula::Const(*value as f32),
        ExprKind::Name(name) => Formula::Input(inputs.iter().position(|input| input == name).ok_or_else(unexpected)?),
        ExprKind::Neg(x) => Formula::Unary(Unary::Neg, operand(x)?),
        ExprKind::Infix(op, a, b) => {
            let op = match op {
                Infix::Add => Binary::Add,
                Infix::Sub => Binary::Sub,
                Infix::Mul => Binary::Mul,
                Infix::Div => Binary::Div,
                _ => return Err(unexpected()),
            };
            Formula::Binary(op, operand(a)?, operand(b)?)
        }
        _ => return Err(unexpected()),
    })
}
