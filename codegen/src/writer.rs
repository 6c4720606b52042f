//! The one writer of kernel text. It indents by braces, and collects the kernel's arguments as they are mentioned.
//!
//! Nothing from a model file or a checkpoint reaches the text but numbers, so layers of one shape share a kernel.

use sinter_lowering::schedule::Arg;

/// A kernel, or a task of a persistent one, that has no name yet.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct KernelText {
    /// What the headers depend on.
    pub preamble: String,
    pub includes: Vec<String>,
    pub code: String,
}

impl KernelText {
    pub fn name(&self, label: &str) -> String {
        format!("{label}_{:012x}", fingerprint(&(self.preamble.clone() + &self.code)) >> 16)
    }

    /// Its name and its whole source. Named after its text, a kernel keeps its cached binary when others change.
    pub fn named(&self, label: &str) -> (String, String) {
        let (name, preamble) = (self.name(label), indent(&self.preamble));
        let includes: String = self.includes.iter().map(|header| format!("#include \"{header}\"\n")).collect();
        let code = indent(&self.code).replace("KERNEL_NAME", &name);
        let source = format!("{preamble}{includes}\nnamespace {name}_ns {{\n{code}}}\n");
        (name, source)
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    includes: Vec<String>,
    /// Each argument, with the C type and name of its field.
    fields: Vec<(Arg, String, String)>,
    /// A skeleton's own struct of arguments, and what its fields hold.
    skeleton_args: Option<(String, Vec<Arg>)>,
    types: Vec<(&'static str, String)>,
    body: String,
    /// In a task, once `body` has become the producer's.
    task_body: Option<String>,
}

/// Members for a `Shape` struct.
pub(crate) fn constants(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("static constexpr int {name} = {value};\n")).collect()
}

impl Writer {
    pub fn line(&mut self, line: impl AsRef<str>) {
        self.body += line.as_ref();
        self.body.push('\n');
    }

    pub fn start_feed(&mut self) {
        self.task_body = Some(std::mem::take(&mut self.body));
    }

    pub fn include(&mut self, header: &str) {
        if self.includes.iter().all(|known| known != header) {
            self.includes.push(header.into());
        }
    }

    /// The expression for an argument.
    pub fn arg(&mut self, arg: Arg, c_type: &str, stem: &str) -> String {
        let known = self.fields.iter().position(|(other, other_type, _)| *other == arg && other_type == c_type);
        let at = known.unwrap_or_else(|| {
            self.fields.push((arg, c_type.into(), format!("{stem}{}", self.fields.len())));
            self.fields.len() - 1
        });
        format!("args.{}", self.fields[at].2)
    }

    /// Takes a struct that a skeleton declares as the kernel's argument, in place of the fields of `arg`.
    pub fn use_args(&mut self, c_type: String, args: Vec<Arg>) {
        self.skeleton_args = Some((c_type, args));
    }

    /// The name of a struct with these members.
    pub fn define(&mut self, stem: &'static str, members: String) -> String {
        let entry = (stem, members);
        let at = self.types.iter().position(|known| *known == entry).unwrap_or_else(|| {
            self.types.push(entry);
            self.types.len() - 1
        });
        format!("{stem}{at}")
    }

    /// The kernel, and what each 64-bit field of its argument holds.
    pub fn finish(self, threads: usize, resident_blocks: usize) -> (KernelText, Vec<Arg>) {
        let (mut code, args) = match self.skeleton_args {
            Some((c_type, args)) => (format!("using Args = {c_type};\n"), args),
            None => {
                let fields: String =
                    self.fields.iter().map(|(_, c_type, name)| format!("{c_type} {name};\n")).collect();
                (format!("struct Args {{\n{fields}}};\n"), self.fields.iter().map(|field| field.0).collect())
            }
        };
        for (at, (stem, members)) in self.types.iter().enumerate() {
            code += &format!("struct {stem}{at} {{\n{members}}};\n");
        }
        let body = self.body;
        code += &match self.task_body {
            None => format!("KERNEL(KERNEL_NAME, {threads}, {resident_blocks}, Args) {{\n{body}}}\n"),
            Some(run) => format!(
                "DEVICE void run(const Args& args) {{\n{run}}}\n\
                 DEVICE void feed(const Args& args, Producer& producer) {{\n{body}}}\n"
            ),
        };
        (KernelText { preamble: String::new(), includes: self.includes, code }, args)
    }
}

/// FNV-1a.
fn fingerprint(text: &str) -> u64 {
    text.bytes().fold(0xCBF2_9CE4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3))
}

fn indent(text: &str) -> String {
    let (mut indented, mut depth) = (String::new(), 0usize);
    for line in text.lines() {
        depth -= usize::from(line.starts_with('}'));
        indented.extend([&"  ".repeat(depth), line, "\n"]);
        depth += usize::from(line.ends_with('{'));
    }
    indented
}
