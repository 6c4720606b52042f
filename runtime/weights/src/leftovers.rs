//! Holds the names of a checkpoint's tensors against those that a graph asks for, to say what an author has left to do.
//!
//! Names are compared with `N` in place of each number, so a list has a line for each kind of tensor.

use std::collections::{BTreeSet, HashMap};

use sinter_checkpoint::Tensor;
use sinter_ir::{Dialect, Graph};

use crate::elem::wide_float;

/// How many names a message lists.
const LISTED_NAMES: usize = 12;

pub(crate) struct Leftovers {
    /// Tensors that the graph does not name, and that no dialect skips.
    pub unused: BTreeSet<String>,
    /// Weights of the graph under whose name nothing is stored.
    pub missing: BTreeSet<String>,
    /// Unquantised matrices that have a name of the graph's, but not its size.
    pub misshapen: BTreeSet<String>,
}

pub(crate) fn without_numbers(name: &str) -> String {
    let is_number = |word: &str| word == "{e}" || word.parse::<usize>().is_ok();
    Vec::from_iter(name.split('.').map(|word| if is_number(word) { "N" } else { word })).join(".")
}

pub(crate) fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| name.escape_debug().to_string()));
    match names.len() {
        0 => "none".into(),
        1..=LISTED_NAMES => names.join(", "),
        count => format!("{}, and {} more", names[..LISTED_NAMES].join(", "), count - LISTED_NAMES),
    }
}

impl Leftovers {
    pub fn new(graph: &Graph, dialect: &Dialect, tensors: &[Tensor]) -> Leftovers {
        let stored =
            BTreeSet::from_iter(tensors.iter().map(|tensor| without_numbers(&dialect.plain_name(&tensor.name))));
        let matrices = graph.matrices.iter().map(|matrix| {
            let stored_name = matrix.view.as_ref().map_or(&matrix.name, |view| &view.stored_name);
            let layouts = [&matrix.name, stored_name].into_iter().flat_map(|name| dialect.layouts(name));
            (
                without_numbers(stored_name),
                Vec::from_iter(layouts.map(|layout| without_numbers(&layout.first_module()))),
            )
        });
        let params =
            graph.params.iter().map(|param| without_numbers(&param.name)).map(|name| (name.clone(), vec![name]));
        let mut unused = BTreeSet::from_iter(stored.iter().filter(|name| !dialect.skips(name)).cloned());
        let mut missing = BTreeSet::new();
        for (weight, places) in BTreeSet::from_iter(matrices.chain(params)) {
            // A bias is a weight of its own, and not a part of its module's matrix.
            let is_part = |rest: &str| rest.is_empty() || (rest.starts_with('.') && !rest.ends_with("bias"));
            let holds = |name: &String| places.iter().any(|place| name.strip_prefix(place).is_some_and(is_part));
            unused.retain(|name| !holds(name));
            missing.extend((!stored.iter().any(holds)).then_some(weight));
        }
        let sizes: HashMap<&str, _> = graph.matrices.iter().map(|own| (&*own.name, [own.rows, own.cols])).collect();
        let misshapen = tensors.iter().filter(|tensor| wide_float(tensor.dtype).is_some()).filter_map(|tensor| {
            let name = dialect.plain_name(&tensor.name);
            (tensor.shape.len() == 2 && tensor.shape != sizes.get(name.strip_suffix(".weight")?)?)
                .then(|| without_numbers(&name))
        });
        Leftovers { unused, missing, misshapen: misshapen.collect() }
    }
}
