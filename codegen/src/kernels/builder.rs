//! What every kernel family writes with: the launch's arguments, its waits, and the parts of its grid.

use sinter_lowering::schedule::{Arg, Bindings, Launch, Operand, Part, Release, Rows};
use sinter_lowering::{Buffer, BufferId, Storage};

use crate::writer::{KernelText, Writer, constants};

pub(super) struct KernelBuilder<'a> {
    pub launch: &'a Launch,
    pub bindings: &'a Bindings,
    pub writer: Writer,
    /// The blocks along x that the parts so far have taken.
    taken: usize,
}

impl<'a> KernelBuilder<'a> {
    pub fn new(launch: &'a Launch) -> Self {
        let mut builder = KernelBuilder { launch, bindings: &launch.bindings, writer: Writer::default(), taken: 0 };
        if launch.release == Release::AtStart {
            builder.line("pdl_launch_dependents();");
        }
        builder
    }

    pub fn finish(self) -> (KernelText, Vec<Arg>) {
        self.writer.finish(self.launch.threads, self.launch.resident_blocks)
    }

    /// Ends a task's own code. What follows is the producer's, for the same parts.
    pub fn start_feed(&mut self) {
        self.writer.start_feed();
        self.taken = 0;
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.writer.line(line);
    }

    pub fn include(&mut self, header: &str) {
        self.writer.include(header);
    }

    /// Waits until the launch before has ended. A kernel is written in the same way whatever its `Join`.
    pub fn wait_for_inputs(&mut self) {
        self.line("pdl_wait();");
        if self.launch.release == Release::AfterInputs {
            self.line("pdl_launch_dependents();");
        }
    }

    /// The expression for an argument.
    pub fn arg(&mut self, arg: Arg, c_type: &str, stem: &str) -> String {
        self.writer.arg(arg, c_type, stem)
    }

    pub fn rows(&mut self) -> String {
        format!("(int){}", self.arg(Arg::Rows, "u64", "rows"))
    }

    pub fn step(&mut self) -> String {
        self.arg(Arg::Step, "const Step*", "step")
    }

    pub fn scratch(&self) -> Arg {
        Arg::Arena(self.bindings.scratch_offset)
    }

    pub fn place(&self, operand: Operand) -> Arg {
        match operand {
            Operand::Buffer(id) => self.bindings.buffers[&id].place,
            Operand::Fixed(arg) => arg,
        }
    }

    pub fn buffer_type(&self, id: BufferId) -> Buffer {
        self.bindings.buffers[&id].buffer
    }

    pub fn buffer(&mut self, id: BufferId) -> String {
        let pointer = match self.buffer_type(id).storage {
            Storage::F32 => "float*",
            Storage::Bf16 => "bf16*",
            Storage::I64 => "i64*",
        };
        self.arg(self.place(Operand::Buffer(id)), pointer, "buffer")
    }

    /// The address of one row of a buffer.
    pub fn row_of(&mut self, id: BufferId, row: &str) -> String {
        let Buffer { elements, parts, .. } = self.buffer_type(id);
        format!("({} + (u64)({row}) * {})", self.buffer(id), elements * parts)
    }

    pub fn element_of(&mut self, id: BufferId, row: &str, index: &str) -> String {
        let position = if self.buffer_type(id).interleaved { format!("interleaved({index})") } else { index.into() };
        format!("{}[{position}]", self.row_of(id, row))
    }

    /// The code of the grid's next part, which has `block`, and `row` too if a block has only one.
    pub fn part(&mut self, part: Part, body: impl FnOnce(&mut Self)) {
        let (first, blocks) = (self.taken, part.blocks);
        self.taken += part.width();
        self.line(format!("if (block_x() < {}) {{", self.taken));
        let block = format!("const int block = block_x() - {first};");
        let locate = match part.rows {
            Rows::BySkeleton => block,
            Rows::One => format!("{block}\nconst int row = 0;"),
            Rows::AlongY => format!("{block}\nconst int row = block_y();"),
            Rows::RunsAlongY(rows) => format!("{block}\nconst int first_row = block_y() * {rows};"),
            Rows::FromSpanEnd(rows) => {
                self.include("step.cuh");
                format!("{block}\nconst int row = row_from_span_end<{rows}>({});\nif (row < 0) return;", self.step())
            }
            Rows::AlongX(rows) | Rows::InGroup(rows) => format!(
                "const int block = (block_x() - {first}) % {blocks}, row = (block_x() - {first}) / {blocks}{};\n\
                 if (row >= {}) return;",
                if part.rows == Rows::InGroup(rows) { format!(" + block_y() * {rows}") } else { String::new() },
                self.rows()
            ),
        };
        self.line(locate);
        body(self);
        self.line("return;\n}");
    }

    /// The whole body of a kernel whose skeleton has no holes: `run<Shape>(args)` in the namespace and header that are
    /// named as the kernel's label. `fixed` and then `operands` are the fields of that namespace's `Args`.
    pub fn run_skeleton(&mut self, sizes: &[(&str, usize)], members: &str, fixed: &[Arg], operands: &[Operand]) {
        let (launch, namespace) = (self.launch, self.launch.kernel.label());
        self.include(&format!("{namespace}.cuh"));
        let args = fixed.iter().copied().chain(operands.iter().map(|&operand| self.place(operand))).collect();
        self.writer.use_args(format!("::{namespace}::Args"), args);
        // The skeleton asserts that its layout fits in SHARED_BYTES.
        let block = constants(&[("THREADS", launch.threads), ("SHARED_BYTES", launch.shared_bytes)]);
        let shape = self.writer.define("Shape", format!("{}{block}{members}", constants(sizes)));
        self.line(format!("::{namespace}::run<{shape}>(args);"));
    }
}
