/* The one symbol that cuda-bindings asks the loader for. stand_in_driver.py supplies the functions behind it. */

void *(*resolve)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status)
{
  *function = resolve(name);
  if (status) *status = !*function;
  return 0;
}
