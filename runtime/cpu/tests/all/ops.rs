use sinter_cpu::{Isa, Run};
use sinter_ir::{Attention, Binary, Data, DeltaRule, Formula, Op, Reduction, SelectBlocks, Summaries, Unary, ValueId};

use crate::fixture::{Fixture, PAGE_TOKENS, pages, run};

#[test]
fn float_primitives_broadcast_and_rearrange() {
    use {Binary::*, Unary::*};
    let mut f = Fixture::default();
    let (x, column, row) = (f.input(&[3, 2, 19]), f.input(&[3, 1, 1]), f.input(&[19]));
    let positive = f.float(Op::Unary(Abs, x), &[3, 2, 19]);
    let mut results = Vec::new();
    for op in [Neg, Exp, Log, Sqrt, Rsqrt, Sin, Cos, Tanh, Floor, Sigmoid, Softplus] {
        results.push(f.float(Op::Unary(op, if matches!(op, Log | Sqrt | Rsqrt) { positive } else { x }), &[3, 2, 19]));
    }
    for op in [Add, Sub, Mul, Div, Min, Max] {
        results.extend([(x, column), (column, x), (row, x)].map(|(a, b)| f.float(Op::Binary(op, a, b), &[3, 2, 19])));
    }
    results.push(f.float(Op::Binary(Pow, positive, row), &[3, 2, 19]));
    for op in [Less, LessEqual, Equal, NotEqual] {
        let condition = f.integer(Op::Binary(op, x, positive), &[3, 2, 19]);
        results.push(f.float(Op::Where { condition, then: column, otherwise: row }, &[3, 2, 19]));
    }
    for axis in 0..3 {
        let with = |size| -> [usize; 3] { std::array::from_fn(|at| if at == axis { size } else { [3, 2, 19][at] }) };
        results.extend([Reduction::Sum, Reduction::Max].map(|kind| f.float(Op::Reduce { kind, x, axis }, &with(1))));
        let slice = f.float(Op::Slice { x, axis, start: 1 }, &with(1));
        results.push(f.float(Op::Concat { parts: vec![slice, positive], axis }, &with([4, 3, 20][axis])));
    }
    results.push(f.float(Op::Transpose { x, axes: (0, 2) }, &[19, 2, 3]));
    results.push(f.float(Op::Transpose { x, axes: (0, 1) }, &[2, 3, 19]));
    f.assert_agrees(&results, "floats");
}

#[test]
fn integer_primitives_wrap_and_clamp() {
    use Binary::*;
    let mut f = Fixture::default();
    let (token, position, iota) = (f.integer(Op::Token, &[]), f.integer(Op::Position, &[]), f.integer(Op::Iota, &[5]));
    let odd = f.integer(Op::Const(Data::I64(vec![0, -1, 67, i64::MIN, i64::MAX])), &[5]);
    let prime = f.integer(Op::Const(Data::I64(vec![1009])), &[]);
    let mixed = f.integer(Op::Binary(Mul, token, odd), &[5]);
    let mut results = Vec::new();
    for op in [Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Shl, Shr, Less, LessEqual, Equal, NotEqual] {
        let wide = f.integer(Op::Binary(op, mixed, odd), &[5]);
        results.push(f.integer(Op::Binary(Rem, wide, prime), &[5]));
    }
    let near = f.integer(Op::Binary(Sub, position, iota), &[5]);
    results.extend(
        [Reduction::Sum, Reduction::Max, Reduction::Xor]
            .map(|kind| f.integer(Op::Reduce { kind, x: near, axis: 0 }, &[1])),
    );
    results.extend([Unary::Neg, Unary::Abs].map(|op| f.integer(Op::Unary(op, near), &[5])));
    let x = f.input(&[9]);
    let inverse = f.float(Op::Binary(Div, x, x), &[9]);
    let large = f.float(Op::Binary(Div, inverse, x), &[9]);
    results.push(f.integer(Op::Unary(Unary::ToInt, large), &[9]));
    results.push(f.float(Op::Take { x, index: near }, &[5]));
    let tied = f.float(Op::Unary(Unary::Floor, x), &[9]);
    results.push(f.integer(Op::TopK { x: tied }, &[4]));
    f.assert_agrees(&results, "integers");
}

fn stateful(f: &mut Fixture) -> Vec<ValueId> {
    let (x, token) = (f.input(&[2, 3]), f.integer(Op::Token, &[]));
    let mut results = vec![
        f.float(Op::Past { x, stride: 3, fill: 0.5 }, &[4, 2, 3]),
        f.integer(Op::Past { x: token, stride: 1, fill: 7.0 }, &[3]),
    ];
    let (query, key, weights) = (f.input(&[2, 20]), f.input(&[20]), Some(f.input(&[2])));
    let score = Formula::Binary(Binary::Max, Formula::Input(0).into(), Formula::Const(0.0).into());
    let selected = f.integer(SelectBlocks { query, key, block_tokens: 3, score, weights }.into(), &[4]);
    let (query, key, value) = (f.input(&[4, 84]), f.input(&[2, 84]), f.input(&[2, 84]));
    results.push(selected);
    let (plain, blocks, window) = (Attention::plain(query, key, Some(value), 0.3), Some(selected), Some(5));
    let (sinks, narrow) = (Some(f.input(&[4])), Some(f.input(&[2, 21])));
    let summaries = Some(Summaries { key: value, block_tokens: 3 });
    for (op, value_size) in [
        (plain, 84),
        (Attention { blocks, ..plain }, 84),
        (Attention { window, sinks, value: narrow, ..plain }, 21),
        (Attention { window, soft_cap: Some(0.7), value: narrow, ..plain }, 21),
        (Attention { window: Some(1000), value: None, ..plain }, 40),
        (Attention { window, summaries, value: None, ..plain }, 40),
        (Attention { blocks, summaries, value: None, ..plain }, 84),
    ] {
        results.push(f.float(op.into(), &[4, value_size]));
    }
    let (query, key, value, gate) = (f.input(&[2, 3]), f.input(&[2, 3]), f.input(&[4, 21]), f.input(&[4]));
    let beta = f.float(Op::Unary(Unary::Sigmoid, gate), &[4]);
    let log_decay = f.float(Op::Unary(Unary::Neg, beta), &[4]);
    results.extend([false, true].map(|tiled| {
        f.float(DeltaRule { query, key, value, beta, log_decay, tiled, has_delta: true }.into(), &[4, 21])
    }));
    results
}

#[test]
fn stateful_ops_agree_for_any_chunk_size() {
    let mut f = Fixture::default();
    let results = stateful(&mut f);
    f.assert_agrees(&results, "state");
}

#[test]
fn batched_and_resumed_sequences_give_the_same_bits() {
    let mut f = Fixture::default();
    let results = stateful(&mut f);
    let (graph, tokens) = (f.graph(&results), [f.tokens(40), f.tokens(40)]);
    let mut machine = f.machine(&graph, Isa::widest());
    let alone = tokens.each_ref().map(|tokens| run(&mut machine, 2, tokens, 0, 40));
    run(&mut machine, 0, &tokens[0][..23], 0, 23);
    let (snapshot, held) = (machine.snapshot(0).unwrap(), [pages(0), pages(1)]);
    for step in 0..17 {
        let runs = [(1, step), (0, 23 + step)].map(|(sequence, start)| Run {
            sequence,
            start,
            tokens: &tokens[sequence][start..=start],
            pages: &held[sequence],
        });
        machine.step(&runs, None).unwrap();
        assert_eq!(machine.logits(&[0, 1], None).unwrap(), [&alone[1][step][..], &alone[0][23 + step]].concat());
    }
    machine.restore(1, &snapshot).unwrap();
    (0..23usize.div_ceil(PAGE_TOKENS)).for_each(|page| machine.copy_page(held[0][page], held[1][page]).unwrap());
    assert_eq!(run(&mut machine, 1, &tokens[0], 23, 4), alone[0][23..]);
}

#[test]
fn misuse_is_an_error() {
    let mut f = Fixture::default();
    let results = stateful(&mut f);
    let graph = f.graph(&results);
    let mut machine = f.machine(&graph, Isa::widest());
    let good = Run { sequence: 0, start: 0, tokens: &[1], pages: &[0] };
    let bad = [
        Run { sequence: 3, ..good },
        Run { start: 5, ..good },
        Run { pages: &[30], ..good },
        Run { tokens: &[], ..good },
    ];
    assert!(bad.iter().all(|&run| machine.step(&[run], None).is_err()));
    assert!(machine.step(&[good, good], None).is_err() && machine.restore(0, &[0]).is_err());
    machine.step(&[good], None).unwrap();
    assert!(machine.logits(&[1], None).is_err());
}
