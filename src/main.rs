fn main() -> std::process::ExitCode {
    meshbus::cli::main()
}

/// The only two functions that are used of the system's maths library, which every hook would otherwise have to load.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "these have the signatures and meaning of the C functions that they stand in for")]
mod maths {
    #[unsafe(no_mangle)]
    extern "C" fn log(x: f64) -> f64 {
        libm::log(x)
    }

    #[unsafe(no_mangle)]
    extern "C" fn pow(x: f64, y: f64) -> f64 {
        libm::pow(x, y)
    }
}
