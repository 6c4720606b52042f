fn main() -> std::process::ExitCode {
    sinter_cli::sinter()
}
