/* The subcommands of `latent`. Each takes its own name as argv[0] and returns the exit status. */
#pragma once

int lt_command_batch(int argc, char **argv);
int lt_command_bench(int argc, char **argv);
int lt_command_chat(int argc, char **argv);
int lt_command_eval(int argc, char **argv);
int lt_command_http(int argc, char **argv);
int lt_command_list(int argc, char **argv);
int lt_command_pull(int argc, char **argv);
int lt_command_report(int argc, char **argv);
int lt_command_run(int argc, char **argv);
int lt_command_sleep(int argc, char **argv);
int lt_command_status(int argc, char **argv);
int lt_command_wake(int argc, char **argv);
