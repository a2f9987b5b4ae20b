fn main() -> std::process::ExitCode {
    meshbus::cli::main()
}
