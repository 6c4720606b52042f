fn main() -> std::process::ExitCode {
    sinter_cli::ir_check()
}
