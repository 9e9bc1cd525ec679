fn main() -> std::process::ExitCode {
    tideover::cli::main()
}
