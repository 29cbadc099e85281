fn main() -> std::process::ExitCode {
    lookaside::cli::main()
}
