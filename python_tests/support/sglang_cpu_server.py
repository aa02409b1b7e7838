"""Run this as `sglang serve`: it serves on the CPU, with the fault that a test can switch on."""

import sys


def _schedule(*arguments, **options):
    import sglang_on_cpu
    import switched_fault

    sglang_on_cpu.install()
    switched_fault.plant()
    from sglang.srt.managers.scheduler import run_scheduler_process

    run_scheduler_process(*arguments, **options)


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    launch_server(prepare_server_args(sys.argv[1:]), run_scheduler_process_func=_schedule)
