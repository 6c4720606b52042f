//! Re-encoding with the schemes' encoders.

use sinter_ir::MatrixId;
use sinter_weights::Model;

use crate::fixture::*;

fn requantized(model: &Model, changes: &str) -> Result<Model, String> {
    let changes: Vec<_> = changes.split(',').map(|change| change.parse().unwrap()).collect();
    model.requantized(&changes, None).map_err(|error| error.0)
}

fn stored(rows: usize, cols: usize, values: &[f32]) -> Model {
    Fixture::new(&table("m", rows, cols), &[floats("m.weight", &[rows, cols], values)]).open()
}

/// Several strips and partial tiles, with rows of very different sizes and a row of zeros.
fn uneven() -> (Model, Vec<f32>) {
    let weight = |at: usize| (at as f32 * 0.37).sin() * (at / 576 % 7) as f32 * (1.0 + (at / 576) as f32) * 1e-4;
    let values: Vec<f32> = (0..300 * 576).map(weight).collect();
    (stored(300, 576, &values), values)
}

#[test]
fn each_encoder_is_as_close_as_its_codes_allow() {
    let (model, values) = uneven();
    // Half a step: relative for 8 bits or more, and of the largest weight in a tile for 4.
    let limits = [
        ("f32", 0.0),
        ("bf16", 1.0 / 256.0),
        ("mxfp8", 1.0 / 16.0),
        ("fp8_block", 1.0 / 16.0),
        ("fp8_channel", 1.0 / 16.0),
        ("fp8_tensor", 1.0 / 16.0),
        ("nvfp4", 1.0 / 6.0 * 17.0 / 16.0),
        ("mxfp4", 1.0 / 3.0),
        ("mlx_affine", 1.0 / 15.0 * 17.0 / 16.0),
    ];
    for (scheme, limit) in limits {
        let encoded = requantized(&model, &format!("dense={scheme}")).unwrap();
        let is_narrow = encoded.weights.format(MatrixId(0)).planes[0].elem.bits() == 4;
        let found = weights(&encoded, 0, 0);
        for (found, values) in found.chunks(32).zip(values.chunks(32)) {
            let peak = values.iter().fold(0.0, |peak: f32, x| peak.max(x.abs()));
            for (found, x) in found.iter().zip(values) {
                let allowed = limit * if is_narrow { peak } else { x.abs().max(1e-5) };
                assert!((found - x).abs() <= allowed, "{scheme}: {x} became {found}");
            }
        }
        assert_eq!(found == values, scheme == "f32");
    }
}

#[test]
fn rows_are_the_same_however_they_are_asked_for() {
    let (model, _) = uneven();
    for scheme in ["nvfp4", "fp8_block", "mlx_affine"] {
        let encode = || requantized(&model, &format!("dense={scheme}")).unwrap();
        let (whole, again) = (planes(&encode(), 0, 0), encode());
        for (number, plane) in again.weights.format(MatrixId(0)).planes.iter().enumerate().rev() {
            let (rows, row_bytes) = (plane.rows(300) / 3..plane.rows(300).div_ceil(2), plane.row_bytes(576));
            let mut bytes = vec![0; rows.len() * row_bytes];
            again.weights.read_plane(MatrixId(0), 0, number, rows.clone(), &mut bytes).unwrap();
            assert!(bytes == whole[number][rows.start * row_bytes..rows.end * row_bytes], "{scheme}, {number}");
        }
    }
}

#[test]
fn widening_is_exact_and_zeros_stay_valid() {
    let (model, _) = uneven();
    for (narrow, wide) in [("mxfp8", "bf16"), ("nvfp4", "f32"), ("fp8_block", "f32"), ("mlx_affine", "f32")] {
        let narrow = requantized(&model, &format!("dense={narrow}")).unwrap();
        assert!(weights(&requantized(&narrow, &format!("dense={wide}")).unwrap(), 0, 0) == weights(&narrow, 0, 0));
    }
    let zeros = requantized(&stored(2, 32, &[0.0]), "dense=nvfp4").unwrap();
    assert_eq!(weights(&zeros, 0, 0), [0.0; 64]);
    assert!(f32::from_le_bytes(planes(&zeros, 0, 0)[2][..].try_into().unwrap()) > 0.0);
}

#[test]
fn only_the_named_groups_change() {
    let model = Model::open(&repository("tests/golden/flash-next-bf16"), &Default::default()).unwrap();
    let model = requantized(&model, "dense=fp8_block,mixers=fp8_channel,head=mxfp8,experts=nvfp4").unwrap();
    for (name, scheme) in [
        ("layers.0.linear_attn.out_proj", "fp8_block"),
        ("layers.0.mlp.shared_expert.up_proj", "fp8_block"),
        ("layers.0.attn_hyper_connection.input_mix_weight_up", "fp8_channel"),
        ("lm_head", "mxfp8"),
        ("layers.2.mlp.experts.{e}.down_proj", "nvfp4"),
        ("layers.2.mlp.gate", "plain"),
        ("embed_tokens", "plain"),
    ] {
        let id = model.graph.matrices.iter().position(|matrix| matrix.name == name).unwrap();
        assert_eq!(model.weights.format(MatrixId(id as u32)).scheme, scheme, "{name}");
    }
    assert!(requantized(&model, "table=nvfp4").err().unwrap().contains("dense, embedding, experts, gates, head"));
}

#[test]
fn mistakes_say_what_would_work() {
    for (changes, expected) in [
        ("head=bf16", "can be re-encoded are dense"),
        ("dense=int3", "bf16, f16, f32, fp8_block"),
        ("dense=bf16,dense=f16", "twice"),
        ("dense=mxfp8", "cols % 32 == 0"),
    ] {
        let error = requantized(&stored(1, 16, &[1.0]), changes).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_draft_scheme_narrows_only_the_large_matrices_that_nothing_else_reads() {
    let linear = |x: &str, at: &str, rows: usize| format!(r#""{at}": Linear(x: "{x}", at: "{at}", out: "[{rows}]")"#);
    let shared = |x: &str| format!(r#""x": {x}, "h": Export(name: "hidden", x: "x"), {}"#, linear("h", "shared", 2048));
    let main = shared(r#"Let("cos(float(iota(1024) + token))")"#);
    let head = shared(r#"Input(name: "hidden", shape: "[1024]")"#);
    let head = [
        head,
        linear("shared", "own", 1024),
        r#""narrow": Let("slice(own, 0, 64)")"#.into(),
        linear("narrow", "small", 2048),
    ]
    .join(", ");
    let shapes = [("shared", [2048, 1024]), ("own", [1024, 2048]), ("small", [2048, 64])];
    let mut fixture = Fixture::new("", &shapes.map(|(name, shape)| bf16s(&format!("{name}.weight"), &shape, &[0.5])));
    let entries = format!(r#"entries: {{ "draft": Entry(nodes: {{ {head} }}) }}, main:"#);
    fixture.write("models/tiny.ron", model_text(&main).replace("main:", &entries));
    fixture.options.entries = vec!["draft".into()];
    let model = fixture.open();
    let bits = |scheme: &str, chosen: &[&str]| {
        let chosen = Vec::from_iter(chosen.iter().map(|change| change.parse().unwrap()));
        let model = model.drafting_in(scheme, &chosen, None).unwrap();
        shapes.map(|(name, _)| {
            let id = model.graph.matrices.iter().position(|matrix| matrix.name == name).unwrap();
            model.weights.format(MatrixId(id as u32)).planes[0].elem.bits()
        })
    };
    assert_eq!(bits(model.inventory.draft_scheme.as_deref().unwrap(), &[]), [16, 8, 16]);
    assert_eq!(bits("nvfp4", &["head=bf16"]), [16, 4, 16]);
    assert_eq!(bits("nvfp4", &["dense=bf16"]), [16; 3]);
    assert_eq!(bits("f32", &[]), [16; 3]);
    let error = model.drafting_in("int3", &[], None).err().unwrap().0;
    assert!(error.contains("--draft-scheme int3") && error.contains("fp8_channel"), "{error}");
}
