fn main() -> std::process::ExitCode {
    lookaside::server::main()
}
